"""Checking a call's prompts and settings, and turning them into requests."""

import hashlib
import itertools
import secrets
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from specjax.checkpoints import Tokenizer
from specjax.checkpoints.text import TextBuilder
from specjax.checkpoints.tokenizer import template_extras
from specjax.decoding.request import Request
from specjax.decoding.sizes import Sizes
from specjax.models import Decoder
from specjax.models.replicas import agree
from specjax.prompts import is_conversation
from specjax.sampling import SamplingBatch, SamplingParams
from specjax.sampling.params import as_python

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]

# Longer text cannot fit, whatever it holds, so it is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 256


def as_list(items: Any, name: str) -> list[Any]:
    """The prompts or conversations of a call. A lone one counts as a list of one."""
    items = as_python(items)
    if isinstance(items, str) or is_conversation(items):
        return [items]
    if isinstance(items, Mapping | bytes) or not hasattr(items, "__iter__"):
        raise ValueError(f"{name} is {items!r:.80}; pass a list of {name}.")
    items = list(map(as_python, items))
    return [items] if items and isinstance(items[0], int) else items


def settings_per_prompt(
    sampling: Mapping[str, Any], count: int
) -> tuple[Sequence[SamplingParams], bool]:
    """Each prompt's settings from a call's keywords, and whether they were given one by one."""
    keywords = dict(sampling)
    params = keywords.pop("params", None)
    if params is not None and keywords:
        raise ValueError(f"Pass params= or keywords, not both; got {', '.join(keywords)} too.")
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams(**keywords)] * count, False
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        raise ValueError(f"params is {params!r:.80}; pass a SamplingParams or a list of them.")
    if len(params) != count:
        raise ValueError(f"params has {len(params)} entries for {count} prompts; pass one each.")
    return params, True


class RequestMaker:
    def __init__(self, model: Decoder, sizes: Sizes, shared_noise: bool) -> None:
        self._info, self._vocab_size = model.info, model.config.vocab_size
        self._max_length, self._max_drafts = sizes.max_length, sizes.max_drafts
        self._shared_noise = shared_noise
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
                prompt = self._encode(item, extras)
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
                text = TextBuilder(self._info.tokenizer, params.stop, context)
                if not sample and (one_each or not requests):
                    needs = row.needs(prompt_logprobs=params.prompt_logprobs)
                shared = prompt, key, params, row, needs, text, logprobs, self._max_drafts
                requests.append(Request(name, len(requests), *shared))
        return requests

    def _resolve(self, params: SamplingParams) -> SamplingParams:
        if params.stop:
            self._tokenizer("stop strings", "stop_token_ids")
        info = self._info
        return params.resolve(info.generation_config, self._vocab_size, info.eos_token_ids)

    def _tokenizer(self, needed_for: str, instead: str) -> Tokenizer:
        if self._info.tokenizer is None:
            raise ValueError(
                f"{self._info.name} has no tokenizer.json, which {needed_for} need; pass {instead}."
            )
        return self._info.tokenizer

    def _encode(self, item: Any, chat_template_kwargs: Mapping[str, Any]) -> list[int]:
        chat = is_conversation(item)
        if chat:
            tokenizer = self._tokenizer("conversations", "token ids")
            item = tokenizer.render_chat(item, **chat_template_kwargs)
        if isinstance(item, str) and item:
            if len(item) > MAX_CHARACTERS_PER_TOKEN * self._max_length:
                raise self._too_long(f"{len(item):,} characters")
            # A chat template writes any BOS token itself.
            item = self._tokenizer("text prompts", "token ids").encode(item, not chat)
        ids = as_python(item)
        if not isinstance(ids, Sequence) or isinstance(ids, bytes):
            raise ValueError(f"it is {item!r:.80}; pass a string or a list of token ids.")
        if not ids:
            raise ValueError("it is empty; pass at least one token.")
        if len(ids) >= self._max_length:
            raise self._too_long(f"{len(ids):,} tokens")
        # Python's own integers are the usual case, and are checked at C speed.
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self._vocab_size:
            return list(ids)
        ids = list(map(as_python, ids))
        for token in ids:
            is_integer = isinstance(token, int) and not isinstance(token, bool)
            if not is_integer or not 0 <= token < self._vocab_size:
                raise ValueError(
                    f"it holds {token!r:.80}, but token ids are the integers of the vocabulary, "
                    f"0 to {self._vocab_size - 1}."
                )
        return ids

    def _too_long(self, size: str) -> ValueError:
        return ValueError(
            f"it is too long: {size} leave no room for a new token within max_length "
            f"{self._max_length}. Shorten it, or raise max_length if the model allows."
        )
