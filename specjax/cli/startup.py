"""From a command's options to running devices, an engine and its settings."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

import jax
from jax.sharding import Mesh

from specjax.cli.options import DeviceOptions, LoadOptions, PromptOptions, SamplingOptions
from specjax.decoding import Engine, load
from specjax.drafters import load_drafter
from specjax.models.sharding import create_mesh
from specjax.prompts import Row, read_rows, refuse_rows
from specjax.report import progress_bar
from specjax.runtime import disk_cache
from specjax.runtime.jax_cache import remove_damaged_entries
from specjax.sampling import SamplingParams


class Session:
    """A command's checked options. Making one starts JAX, but loads nothing."""

    def __init__(
        self,
        loading: LoadOptions,
        devices: DeviceOptions,
        prompting: PromptOptions,
        sampling: SamplingOptions,
    ) -> None:
        if prompting.raw and (prompting.system or prompting.chat_template_kwargs):
            raise ValueError("--system and --chat-template-kwargs need the template; drop --raw.")
        self.loading, self.prompting = loading, prompting
        self.sampling = {
            name: value for name, value in asdict(sampling).items() if value is not None
        }
        if sampling.logit_bias:
            bias = _pairs("--logit-bias", sampling.logit_bias, float, "42=-1.5")
            self.sampling["logit_bias"] = bias
        self.params = SamplingParams(**self.sampling)
        self.extras = _json_object(
            "--chat-template-kwargs", prompting.chat_template_kwargs, '{"enable_thinking": false}'
        )
        self.generation_config = _json_object(
            "--generation-config", loading.generation_config, '{"num_beams": null}'
        )
        self.mesh = start_jax(devices)

    def rows(self, file: str) -> list[Row]:
        """A file's rows, each checked to hold a prompt."""
        rows, faults = list(map(self.with_system, read_rows(file, keep_faults=True))), []
        for row in rows:
            try:
                row.prompt_for(None, extras=self.extras)
            except ValueError as error:
                faults.append(str(error))
        refuse_rows(faults)
        return rows

    def with_system(self, row: Row) -> Row:
        return replace(row, default_system=self.prompting.system)

    def load(self, **changes: Any) -> Engine:
        changes["generation_config"] = self.generation_config or None
        options = asdict(self.loading) | changes
        shape = {"depth": options.pop("draft_depth"), "top_k": options.pop("draft_top_k")}
        names = options.pop("drafter") or ["auto"]
        drafters = [load_drafter(name, **shape) for name in names if name.lower() != "none"]
        with _loading_bars() as progress:
            return load(**options, drafter=drafters or None, mesh=self.mesh, progress=progress)


def start_jax(devices: DeviceOptions, *, distributed: bool = False) -> Mesh | None:
    """Joins the other hosts, and builds the mesh."""
    sizes = _pairs("--mesh", [devices.mesh], int, "data=2,model=4") if devices.mesh else None
    place = (devices.coordinator, devices.num_processes, devices.process_id)
    if distributed or devices.distributed or any(value is not None for value in place):
        _divert_native_output()
        keep_compiled_programs()
        try:
            jax.distributed.initialize(*place)
        except ValueError as error:
            advice = "Give --coordinator, --num-processes and --process-id."
            raise ValueError(f"Cannot join the other hosts: {error} {advice}") from None
    return create_mesh(sizes)


def _divert_native_output() -> None:
    """Keeps what Gloo and NCCL print out of the answers, by sending it to standard error."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)


def keep_compiled_programs() -> None:
    """Turns on JAX's own cache, for training and for many hosts. Other engines have specjax's."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    # Without a writable home, every run compiles.
    with suppress(OSError, RuntimeError):
        folder = disk_cache.home() / "jax"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        remove_damaged_entries(folder)
        jax.config.update("jax_compilation_cache_max_size", disk_cache.MAX_BYTES)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextmanager
def _loading_bars() -> Iterator[Callable[[int, int], None]]:
    """A bar for each model, opened at its first tensor so that a download's bars come first."""
    with ExitStack() as bars:
        advance = None

        def progress(done: int, total: int) -> None:
            nonlocal advance
            megabytes = max(total // 10**6, 1)
            advance = advance or bars.enter_context(progress_bar("Loading", megabytes))
            advance(done * megabytes // max(total, 1), "MB")
            if done >= total:
                bars.close()
                advance = None

        yield progress


def _pairs(name: str, texts: Iterable[str], kind: type, example: str) -> dict[str, Any]:
    items = [item for text in texts for item in text.split(",")]
    with suppress(ValueError):
        pairs = {key.strip(): kind(value) for key, value in (item.split("=") for item in items)}
        if len(pairs) == len(items) and all(pairs):
            return pairs
    raise ValueError(f"{name} is {','.join(items)!r:.80}; write it like {example}, each name once.")


def _json_object(name: str, text: str | None, example: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text or "{}"), dict):
            return value
    raise ValueError(f"{name} is {text!r:.80}; write a JSON object like '{example}'.")
