"""A job's rows: their settings, their faults, and the fingerprints by which a job knows them."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from specjax.checkpoints import Checkpoint
from specjax.checkpoints.generation import read_generation
from specjax.checkpoints.identity import content_digest
from specjax.cli.startup import Session
from specjax.decoding import Engine
from specjax.hardware import predates_ampere
from specjax.prompts import Row
from specjax.prompts.messages import chat_variables
from specjax.prompts.rows import ID_FIELDS
from specjax.sampling import SamplingParams

_DEFAULTS = vars(SamplingParams())


class JobRows:
    def __init__(self, session: Session, rows: Iterable[Row]) -> None:
        self.session, self.rows = session, list(map(session.with_system, rows))
        self.params = [session.params] * len(self.rows)
        self.faults: dict[int, str] = {}
        for index, row in enumerate(self.rows):
            try:
                row.prompt_for(None, extras=session.extras)
                stated = self._stated_temperature if "do_sample" in row.fields else None
                if own := row.sampling(session.params.temperature, stated):
                    with row.naming():
                        self.params[index] = dataclasses.replace(session.params, **own)
            except ValueError as error:
                self.faults[index] = str(error)
        self._unreadable, self._template = frozenset(self.faults), ""

    def __len__(self) -> int:
        return len(self.rows)

    def check(self, engine: Engine, indices: Sequence[int]) -> None:
        """Finds the faults that need the model now, and not hours into the job."""
        named = engine.tokenizer.chat_templates if engine.tokenizer else {}
        self._template = " ".join(
            [*named.values(), str(self.session.extras.get("chat_template", ""))]
        )
        for index in indices:
            try:
                if index not in self.faults:
                    with self.rows[index].naming():
                        self.start(engine, [index])
            except ValueError as error:
                self.faults[index] = str(error)

    def start(self, engine: Engine, indices: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """A row with a seed of its own gets the tokens of its run alone."""
        raw, extras, rows = self.session.prompting.raw, self.session.extras, self.rows
        return engine.completions(
            [rows[i].prompt_for(engine.tokenizer, raw=raw, extras=extras) for i in indices],
            params=[self.params[index] for index in indices],
            chat_template_kwargs=extras,
            first_index=[0 if "seed" in rows[index].sampling() else index for index in indices],
            return_errors=True,
        )

    def fail(self, index: int, error: Exception) -> None:
        problem = re.sub(r" for prompt \d+", "", str(error))
        self.faults[index] = f"{self.rows[index].where}: {problem}"

    def other_fields(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        if index not in self._unreadable:
            is_text = self.session.prompting.raw and isinstance(row.prompt_for(None), str)
            return row.other_fields("" if is_text else self._template)
        return {name: value for name, value in row.fields.items() if name not in ID_FIELDS}

    def other_names(self) -> list[str]:
        readable = (index for index in range(len(self)) if index not in self._unreadable)
        return list(dict.fromkeys(name for i in readable for name in self.other_fields(i)))

    def id(self, index: int) -> Any:
        return index if (own := self.rows[index].id) is None else own

    def fingerprint(self, index: int) -> str:
        """Of all that decides the answers, and of nothing that decides only their speed."""
        row, session = self.rows[index], self.session
        about: Any = row.data
        if index not in self._unreadable:
            prompt = row.prompt(keep_answer=bool(session.extras.get("continue_final_message")))
            changed = {k: v for k, v in vars(self.params[index]).items() if v != _DEFAULTS[k]}
            variables = chat_variables(prompt, session.extras)
            raw = session.prompting.raw or row.is_raw
            about = prompt, variables, raw, dict(sorted(changed.items())), "seed" in row.sampling()
        text = json.dumps([self.model_identity, about], default=str)
        return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()

    @cached_property
    def _stated_temperature(self) -> Any:
        return read_generation(self.checkpoint, self.session.generation_config).get("temperature")

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.session.loading.model, self.session.loading.revision)

    @cached_property
    def model_identity(self) -> tuple[Any, ...]:
        loading, config = self.session.loading, self.checkpoint.config
        stored = config.get("dtype") or config.get("torch_dtype")
        default = (
            "float16" if stored == "bfloat16" and predates_ampere(self.session.mesh) else stored
        )
        digest = content_digest(self.checkpoint, weights=not loading.random_weights)
        form = loading.dtype or default, loading.quantize, loading.random_weights
        return digest, *form, self.session.generation_config
