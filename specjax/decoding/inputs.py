"""Checking a call's prompts and settings, and turning them into requests."""

import hashlib
import itertools
import secrets
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from specjax.checkpoints.chat import template_extras
from specjax.checkpoints.encoding import PromptEncoder
from specjax.checkpoints.text import TextBuilder
from specjax.decoding.request import Request
from specjax.decoding.sizes import Sizes
from specjax.models import Decoder
from specjax.models.replicas import agree
from specjax.prompts import is_conversation
from specjax.sampling import SamplingBatch, SamplingParams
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
        first_index: int = 0,
    ) -> list[Request]:
        """One request for each sample of each item, in order. All are checked before any runs."""
        given, one_each = settings_per_prompt(sampling, len(items))
        settings = list(map(self._resolve, given if one_each else given[:1]))
        extras = template_extras(chat_template_kwargs)
        entropy = next(self._entropy)
        requests: list[Request] = []
        for index, (item, params) in enumerate(zip(items, itertools.cycle(settings)), first_index):
            try:
                prompt = self._encoder.encode(item, extras)
            except ValueError as error:
                raise ValueError(f"Prompt {index}: {error}") from None
            logprobs: list[float | None] | None = [None] if params.prompt_logprobs else None
            # Prompts with settings of their own get the tokens of their runs alone.
            prompt_index = 0 if one_each and params.seed is not None else index
            # An answer starts afresh; a plain prompt's continuation may start with a space.
            context = () if is_conversation(item) else prompt
            key = hashlib.blake2b(array("i", prompt), digest_size=16).digest()
            for sample in range(params.n):
                row = SamplingBatch.for_request(
                    params,
                    prompt_length=len(prompt),
                    max_length=self._max_length,
                    prompt_index=prompt_index,
                    sample_index=sample,
                    entropy=entropy,
                    shared_noise=self._shared_noise,
                )
                name = f"prompt {index}" + (f", sample {sample}" if params.n > 1 else "")
                text = TextBuilder(
                    self._info.tokenizer, params.stop, context, params.skip_special_tokens
                )
                if not sample and (one_each or not requests):
                    needs = row.needs(prompt_logprobs=params.prompt_logprobs)
                shared = prompt, key, params, row, needs, text, logprobs, self._max_drafts
                requests.append(Request(name, len(requests), *shared))
        return requests

    def _resolve(self, params: SamplingParams) -> SamplingParams:
        if params.stop:
            self._encoder.tokenizer("stop strings", "stop_token_ids")
        info = self._info
        return params.resolve(info.generation_config, self._vocab_size, info.eos_token_ids)
