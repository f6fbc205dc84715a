"""`load`: from names to an engine."""

import os
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh
from jax.typing import DTypeLike

from specjax.checkpoints import load_model
from specjax.checkpoints.generation import read_generation
from specjax.checkpoints.keywords import checks_keywords
from specjax.checkpoints.loading import check_options, open_checkpoint, parse_dtype
from specjax.decoding.engine import Engine
from specjax.decoding.sizes import EngineSettings
from specjax.drafters import DrafterOptions, as_proposer
from specjax.hardware import predates_ampere
from specjax.models import Decoder
from specjax.models.sharding import auto_mesh
from specjax.models.weights import Progress
from specjax.report import LOG
from specjax.sampling import Rule
from specjax.sampling.defaults import check_generation_config


@checks_keywords
def load(
    model: str | os.PathLike[str] | Decoder,
    drafter: Any = "auto",
    *,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    max_length: int | None = None,
    batch_size: int | None = None,
    cache_bytes: int | None = None,
    draft_tokens: int | None = None,
    verifier: Rule | None = None,
    attention: str | None = None,
    mesh: Mesh | None = None,
    generation_config: Mapping[str, Any] | None = None,
    random_weights: bool = False,
    progress: Progress | None = None,
) -> Engine:
    """Loads a target model and its drafter.

    Args:
        model: A hub name or a folder, of a model or a LoRA adapter, or a model from `load_model`.
        drafter: None for plain decoding, `"lookup"`, `"mtp"` for the model's own modules, a hub
            name or folder, a `SpeculativeProposer`, a function `propose(tokens, length)`, or a
            list of these. `"auto"` is lookup, together with those modules if there are any.
        revision: The target's branch, tag or commit on the hub, as in `name@revision`.
        dtype: The type of weights and activations, or its name; by default the checkpoint's own,
            with float16 for bfloat16 on a GPU that lacks it.
        quantize: `"int8"` rounds the target's matrices while loading.
        max_length: The most tokens of a prompt and its answer; by default what fits the model
            and the cache.
        batch_size: The most requests that run at once. The others wait.
        cache_bytes: The memory of all caches and recurrent states, over all devices.
        draft_tokens: Fixes the drafts per row and step. By default they adapt.
        verifier: Forces `"rejection"` or `"block"`, which make the drafter propose chains, or
            `"gumbel"`. Seeded and greedy requests give plain decoding's tokens under any.
        attention: Forces `"xla"`, `"cpu"`, `"pallas_gpu"` or `"pallas_tpu"`.
        mesh: Weights and caches are split over its `model` axis, and rows over the others.
        generation_config: Changes to `generation_config.json`. None turns a key off.
        random_weights: Builds the target and drafters from their configs alone, for benchmarks.
        progress: Called with the bytes loaded so far and their total, for each model in turn.
    """
    settings = EngineSettings(
        max_length, batch_size, cache_bytes, draft_tokens, verifier, attention
    )
    check_options(dtype, quantize)
    if draft_tokens == 0 and drafter == "auto":  # Modules that never draft are not worth loading.
        drafter = "lookup"
    proposer = None if drafter is None else as_proposer(drafter)
    if isinstance(model, Decoder):
        if revision is not None or generation_config is not None:
            raise ValueError(
                "The model is loaded; pass revision or generation_config to load_model."
            )
        _check_loaded(model, dtype, quantize, mesh)
    else:
        checkpoint = open_checkpoint(model, revision)
        check_generation_config(read_generation(checkpoint, generation_config))
        model = load_model(
            checkpoint,
            generation_config=generation_config,
            dtype=dtype,
            quantize=quantize,
            mesh=mesh,
            random_weights=random_weights,
            progress=progress,
        )
    if dtype is not None and model.dtype.name == "bfloat16" and predates_ampere(model.mesh):
        LOG.warning("This GPU has no bfloat16; dtype='float16' is much faster.")
    if proposer is not None:
        options = DrafterOptions(
            random_weights=random_weights,
            attention=attention,
            chains=verifier in ("rejection", "block"),
            fixed_budget=draft_tokens is not None,
            max_length=settings.max_length,
            progress=progress,
        )
        with model.on_devices():
            proposer = proposer.bind(model, options)
    return Engine(model, proposer, settings)


def _check_loaded(model: Decoder, dtype: Any, quantize: str | None, mesh: Mesh | None) -> None:
    asked = {
        "dtype": None if dtype is None else parse_dtype(dtype),
        "quantize": quantize,
        "mesh": auto_mesh(mesh),
    }
    for name, value in asked.items():
        if value is not None and value != (actual := getattr(model.placement, name)):
            raise ValueError(
                f"{name} is {value}, but the model was loaded with {actual}; pass it to load_model."
            )
