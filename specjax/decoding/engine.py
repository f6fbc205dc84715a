"""`Engine`: the calls that generate text."""

import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.checkpoints import Tokenizer, replace_weights
from specjax.decoding.completion import Completion
from specjax.decoding.inputs import Conversation, Prompt, RequestMaker, as_list
from specjax.decoding.planner import Planner
from specjax.decoding.request import Request
from specjax.decoding.runner import Runner
from specjax.decoding.scheduler import Scheduler
from specjax.decoding.settings import EngineSettings
from specjax.decoding.sizing import size_engine
from specjax.decoding.stream import Stream
from specjax.drafters import SpeculativeProposer
from specjax.models import Decoder
from specjax.prompts import is_conversation
from specjax.structures import SpeculativeProposals

TemplateExtras = Mapping[str, Any] | None


class Engine:
    """A target model, its drafter and their caches. Make one with `specjax.load`.

    Sampling settings are the keywords of `SamplingParams`, or `params=` with one of those or one
    per prompt. Calls from several threads take turns.
    """

    def __init__(
        self, model: Decoder, drafter: SpeculativeProposer | None, settings: EngineSettings
    ) -> None:
        sizes, self._limits, fixed_drafts = size_engine(model, drafter, settings)
        self._settings = settings
        self._runner = Runner(model, drafter, sizes, settings.attention, settings.verifier)
        self._planner = Planner(self._runner, self._limits, fixed_drafts)
        self._requests = RequestMaker(model, self._limits, settings.verifier == "gumbel")
        self._lock = threading.RLock()
        self._seated: Scheduler | None = None
        self._plain: Engine | None = None

    @property
    def model(self) -> Decoder:
        return self._runner.target

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.model.info.tokenizer

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._limits.max_length

    def generate(self, prompts: Prompt | Sequence[Prompt], **sampling: Any) -> list[Completion]:
        """Continues strings or lists of token ids. A prompt's `n` samples are side by side."""
        prompts = as_list(prompts, "prompts")
        if any(map(is_conversation, prompts)):
            raise ValueError("prompts holds a conversation; pass those to Engine.chat.")
        return self._in_order(self.completions(prompts, **sampling))

    def chat(
        self,
        conversations: Sequence[Conversation],
        *,
        chat_template_kwargs: TemplateExtras = None,
        **sampling: Any,
    ) -> list[Completion]:
        """Answers lists of messages through the model's chat template."""
        conversations = as_list(conversations, "conversations")
        for index, conversation in enumerate(conversations):
            if not is_conversation(conversation):
                raise ValueError(
                    f"Conversation {index} is {conversation!r:.80}; pass a list of messages such "
                    'as [{"role": "user", "content": "Hello"}].'
                )
        sampling["chat_template_kwargs"] = chat_template_kwargs
        return self._in_order(self.completions(conversations, **sampling))

    def completions(
        self,
        prompts: Sequence[Prompt | Conversation],
        *,
        chat_template_kwargs: TemplateExtras = None,
        first_index: int = 0,
        **sampling: Any,
    ) -> Iterator[tuple[int, Completion]]:
        """Completions as they finish, each with its index in the list that `generate` gives.

        If `prompts` is the part of a longer list from `first_index` on, a seed gives each prompt
        the tokens that it would get in that list.
        """
        prompts = as_list(prompts, "prompts")
        requests = self._requests.make(prompts, chat_template_kwargs, sampling, first_index)
        return (
            (request.index, request.completion())
            for ended in self._serve(requests)
            for request in ended
        )

    def stream(
        self,
        prompt: Prompt | Conversation,
        *,
        chat_template_kwargs: TemplateExtras = None,
        **sampling: Any,
    ) -> Stream:
        """Pieces of one answer's text, as they are accepted."""
        if self.tokenizer is None:
            raise ValueError(f"{self.model.info.name} has no tokenizer.json to stream text with.")
        requests = self._requests.make([prompt], chat_template_kwargs, sampling)
        if len(requests) > 1:
            raise ValueError(f"n is {len(requests)}, but a stream is one answer; use generate.")
        return Stream(requests[0], self._serve(requests, streaming=True))

    def propose(self, prompts: Prompt | Sequence[Prompt]) -> SpeculativeProposals:
        """The drafts that a greedy step would verify after each prompt's last token."""
        greedy = {"temperature": 0, "max_new_tokens": None}
        requests = self._requests.make(as_list(prompts, "prompts"), None, greedy)
        if not (requests and self._limits.max_drafts):
            return SpeculativeProposals(jnp.zeros((len(requests), 0), jnp.int32), no_proposals=True)
        rows = []
        for request in requests:
            request.only_proposes = True
            scheduler = self._scheduler([request])
            with self._turn(scheduler):
                rows.append(scheduler.propose(self._limits.max_drafts))
                scheduler.suspend()
        proposals = jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts)), *rows)
        return replace(proposals, no_proposals=not proposals.proposal_lens.any())

    def update_weights(self, weights: Decoder | Mapping[str, Any] | Iterable[Any]) -> None:
        """Gives the target new weights, without compiling, and drops cached prefixes.

        `weights` is a model, or pairs of checkpoint name and array: all or some, in any sharding.
        """
        with self._lock:
            self._set_model(replace_weights(self.model, weights))

    def reset(self) -> None:
        """Forgets what the drafters have learned, and every cached prefix."""
        with self._turn(None):
            self._runner.release()
            self._planner.reset()

    def release_cache(self) -> None:
        """Gives back the memory of the caches and the drafters' tables until the next call."""
        with self._turn(None):
            self._runner.release()
        if self._plain is not None:
            self._plain.release_cache()

    def plain(self) -> "Engine":
        """An engine with the same weights and settings, no drafter, and a cache of its own."""
        with self._lock:
            if self._plain is None and self._runner.drafter is not None:
                settings = replace(self._settings, max_length=self.max_length)
                self._plain = Engine(self.model, None, settings)
            return self._plain or self

    def _set_model(self, model: Decoder) -> None:
        with self._turn(None):
            self._runner.set_target(model)
            self._runner.forget_prefixes()
        if self._plain is not None:
            self._plain._set_model(model)

    def _scheduler(self, requests: Sequence[Request], streaming: bool = False) -> Scheduler:
        return Scheduler(self._runner, self._planner, self._limits, requests, streaming=streaming)

    def _in_order(self, completions: Iterator[tuple[int, Completion]]) -> list[Completion]:
        with self._lock:
            return [completion for _, completion in sorted(completions, key=lambda x: x[0])]

    def _serve(
        self, requests: Sequence[Request], streaming: bool = False
    ) -> Generator[list[Request], None, None]:
        """The requests that end in each call of the device. The lock is free in between."""
        scheduler = self._scheduler(requests, streaming)
        try:
            while True:
                with self._turn(scheduler):
                    if scheduler.done:
                        return
                    ended = scheduler.advance()
                yield ended
        finally:
            if self._seated is scheduler:
                with self._turn(None):
                    pass

    @contextmanager
    def _turn(self, scheduler: Scheduler | None) -> Iterator[None]:
        """Hands the seats to `scheduler`. A paused stream gives them up, and resumes later."""
        with self._lock:
            try:
                previous, self._seated = self._seated, scheduler
                if previous is not None and previous is not scheduler:
                    previous.suspend()
                yield
            except BaseException:
                # An error or an interrupt can leave the pages and their ledger half updated.
                self._seated = None
                self._runner.release()
                raise
