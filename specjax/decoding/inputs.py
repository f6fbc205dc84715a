"""Checking a call's prompts and settings, and turning them into requests."""

import hashlib
import itertools
import secrets
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from specjax.checkpoints.chat import CHAT_KEYWORDS, template_extras
from specjax.checkpoints.encoding import PromptEncoder
from specjax.checkpoints.text import TextBuilder
from specjax.decoding.request import Request
from specjax.decoding.sizes import Sizes
from specjax.models import Decoder
from specjax.models.replicas import agree
from specjax.prompts import is_conversation
from specjax.prompts.messages import chat_variables
from specjax.sampling import SamplingBatch, SamplingNeeds, SamplingParams
from specjax.sampling.batch import own_fields
from specjax.sampling.params import settings_per_prompt

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


class RequestMaker:
    def __init__(self, model: Decoder, sizes: Sizes, shared_noise: bool) -> None:
        self._info, self._vocab_size = model.info, model.config.vocab_size
        self._max_length, self._max_drafts = sizes.max_length, sizes.max_drafts
        self._encoder, self._shared_noise = PromptEncoder(model, sizes.max_length), shared_noise
        # Hosts agree once, since a caller must start no collective beside the engine's thread.
        self._entropy = itertools.count(agree(model.mesh, secrets.randbits(62)))

    def make(
        self,
        items: Sequence[Prompt | Conversation],
        chat_template_kwargs: Mapping[str, Any] | None,
        sampling: dict[str, Any],
        first_index: int | Sequence[int] = 0,
    ) -> list[Request]:
        """One request for each sample of each item, in order. All are checked before any runs."""
        keywords = {name: sampling.pop(name) for name in CHAT_KEYWORDS if name in sampling}
        if keywords and not any(map(is_conversation, items)):
            raise ValueError(f"{', '.join(keywords)} needs a conversation, not a plain prompt.")
        extras = {**template_extras(chat_template_kwargs), **keywords}
        given, one_each = settings_per_prompt(sampling, len(items))
        resolved = {key: self._resolve(each) for key, each in {id(x): x for x in given}.items()}
        is_listed = isinstance(first_index, Sequence)
        indices = first_index if isinstance(first_index, Sequence) else itertools.count(first_index)
        entropy, rows = next(self._entropy), dict[int, tuple[SamplingBatch, SamplingNeeds]]()
        requests: list[Request] = []
        for index, item, key in zip(indices, items, map(id, given)):
            params = resolved[key]
            try:
                prompt = self._encoder.encode(item, extras)
            except ValueError as error:
                raise ValueError(f"Prompt {index}: {error}") from None
            logprobs: list[float | None] | None = [None] if params.prompt_logprobs else None
            # Prompts with settings of their own get the tokens of their runs alone.
            prompt_index = 0 if one_each and params.seed is not None and not is_listed else index
            # An answer starts afresh; a plain prompt's continuation may start with a space.
            continues = chat_variables(item, extras).get("continue_final_message")
            context = () if is_conversation(item) and not continues else prompt
            digest = hashlib.blake2b(array("i", prompt), digest_size=16).digest()
            if key not in rows:  # Requests share its lists, which may span the vocabulary.
                row = SamplingBatch.for_request(
                    params,
                    prompt_length=len(prompt),
                    max_length=self._max_length,
                    shared_noise=self._shared_noise,
                )
                rows[key] = row, row.needs(prompt_logprobs=params.prompt_logprobs)
            common, needs = rows[key]
            for sample in range(params.n):
                place = len(prompt), self._max_length, prompt_index, sample, entropy
                row = replace(common, **own_fields(params, *place))
                name = f"prompt {index}" + (f", sample {sample}" if params.n > 1 else "")
                text = TextBuilder(
                    self._info.tokenizer, params.stop, context, params.skip_special_tokens
                )
                shared = prompt, digest, params, row, needs, text, logprobs, self._max_drafts
                requests.append(Request(name, len(requests), *shared))
        return requests

    def _resolve(self, params: SamplingParams) -> SamplingParams:
        if params.stop:
            self._encoder.tokenizer("stop strings", "stop_token_ids")
        info = self._info
        return params.resolve(info.generation_config, self._vocab_size, info.eos_token_ids)
