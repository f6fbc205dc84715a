"""`Engine`: the calls that generate text."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.checkpoints import Tokenizer, replace_weights
from specjax.checkpoints.encoding import as_list
from specjax.decoding.budget import Budget
from specjax.decoding.cache_memory import lacks_room_for_a_copy, promise
from specjax.decoding.calls import Answers, Call, Stream
from specjax.decoding.completion import Completion
from specjax.decoding.inputs import Conversation, Prompt, RequestMaker
from specjax.decoding.precompiler import Precompiler
from specjax.decoding.programs import Programs
from specjax.decoding.runner import Runner
from specjax.decoding.scheduler import Scheduler
from specjax.decoding.sizes import EngineSettings, size_engine
from specjax.drafters import Mixture
from specjax.models import Decoder, count_bytes
from specjax.prompts import is_conversation
from specjax.runtime.fork import refuse_forked_child
from specjax.structures import SpeculativeProposals

TemplateExtras = Mapping[str, Any] | None

# A smaller model's step is shorter than the clock's jitter, so it always drafts in full. And only
# after many steps would a better program repay its compilation.
TINY_MODEL_BYTES, TINY_MODEL_PATIENCE = 4 * 2**20, 1000


class Engine:
    """A target model, its drafter and their caches. Make one with `specjax.load`.

    Sampling settings are the keywords of `SamplingParams`, or `params=` with one of those or one
    per prompt. Calls from any thread join one running batch.
    """

    def __init__(self, model: Decoder, drafter: Mixture | None, settings: EngineSettings) -> None:
        self._drafter, self._settings = drafter, settings
        self._sizes = sizes = size_engine(model, drafter, settings)
        tiny = count_bytes(model) < TINY_MODEL_BYTES
        budget = Budget(sizes, drafter, fixed=settings.draft_tokens is not None, untimed=tiny)
        runner = Runner(Programs(model, drafter, sizes, settings))
        self._weights = runner.weights(0, model, drafter)
        promise(self, model, sizes.cache_bytes, runner.has_cache)
        self._requests = RequestMaker(model, sizes, settings.verifier == "gumbel")
        precompiler = Precompiler(runner, budget, TINY_MODEL_PATIENCE if tiny else 0)
        self._scheduler = Scheduler(runner, budget, precompiler)
        self._plain: Engine | None = None
        weakref.finalize(self, self._scheduler.close)

    @property
    def model(self) -> Decoder:
        return self._weights.model

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.model.info.tokenizer

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._sizes.max_length

    def generate(self, prompts: Prompt | Sequence[Prompt], **sampling: Any) -> list[Completion]:
        """Continues strings or lists of token ids. A prompt's `n` samples are side by side."""
        prompts = as_list(prompts, "prompts")
        if any(map(is_conversation, prompts)):
            raise ValueError("prompts holds a conversation; pass those to Engine.chat.")
        return _in_order(self._call(prompts, **sampling))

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
        return _in_order(self._call(conversations, chat_template_kwargs, **sampling))

    def completions(
        self,
        prompts: Sequence[Prompt | Conversation],
        *,
        chat_template_kwargs: TemplateExtras = None,
        first_index: int | Sequence[int] = 0,
        return_errors: bool = False,
        **sampling: Any,
    ) -> Iterator[tuple[int, Any]]:
        """Completions as they finish, each with its index in the list that `generate` gives.

        If `prompts` is the part of a longer list from `first_index` on, a seed gives each prompt
        the tokens that it would get in that list; `first_index` may also list each one's index
        there. The work starts at the first read. If a request fails, its error is raised after the
        other completions or, with `return_errors`, is given in its completion's place.
        """
        prompts = as_list(prompts, "prompts")
        if isinstance(first_index, Sequence) and len(first_index) != len(prompts):
            raise ValueError(
                f"first_index has {len(first_index)} entries for {len(prompts)} prompts."
            )
        call = self._call(prompts, chat_template_kwargs, first_index, **sampling)
        return self._as_finished(call, return_errors)

    def submit(
        self,
        prompt: Prompt | Conversation,
        *,
        chat_template_kwargs: TemplateExtras = None,
        **sampling: Any,
    ) -> Future[list[Completion]]:
        """Starts one prompt's `n` samples, and returns at once. `cancel` works until it is done."""
        return Answers(self._call([prompt], chat_template_kwargs, **sampling))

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
        call = self._call([prompt], chat_template_kwargs, **sampling)
        if call.size > 1:
            raise ValueError(f"n is {call.size}, but a stream is one answer; use generate.")
        return Stream(call)

    def propose(self, prompts: Prompt | Sequence[Prompt]) -> SpeculativeProposals:
        """The drafts after each prompt's last token, if a greedy step could verify them all."""
        refuse_forked_child()
        greedy: dict[str, Any] = {"temperature": 0, "max_new_tokens": None}
        requests = self._requests.make(as_list(prompts, "prompts"), None, greedy)
        if not (requests and self._sizes.max_drafts):
            return SpeculativeProposals(jnp.zeros((len(requests), 0), jnp.int32), no_proposals=True)
        for request in requests:
            call = Call(self._scheduler, [request], self._weights)
            call.proposes = True
            list(call.read())
            if request.error is not None:
                raise request.error
        rows = [request.proposals for request in requests]
        proposals = jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts)), *rows)
        return replace(proposals, no_proposals=not proposals.proposal_lens.any())

    def update_weights(self, weights: Decoder | Mapping[str, Any] | Iterable[Any]) -> None:
        """Gives later calls new weights, without compiling. Earlier calls keep the old to the end.

        `weights` is a model, or pairs of checkpoint name and array: all or some, in any sharding.
        """

        def update() -> None:
            if lacks_room_for_a_copy(self.model):
                self._release_if_idle()
                if self._plain is not None:
                    self._plain._scheduler.run(self._plain._release_if_idle)
            self._set_model(replace_weights(self.model, weights))

        # On the engine's thread, since work that spans devices must be started in one order.
        self._scheduler.run(update)

    def reset(self) -> None:
        """Forgets what the drafters have learned, and every cached prefix.

        It first lets compilation in the background finish, so that runs after a reset are alike.
        """
        self._scheduler.run(partial(self._scheduler.release, keep_learned=False), settled=True)
        if self._plain is not None:
            self._plain.reset()

    def release_cache(self) -> None:
        """Frees the KV caches until the next request, and keeps what the drafters have learned."""
        self._scheduler.run(partial(self._scheduler.release, keep_learned=True))
        if self._plain is not None:
            self._plain.release_cache()

    def plain(self) -> "Engine":
        """An engine with the same weights and settings, no drafter, and a cache of its own."""

        def make() -> None:
            settings = replace(self._settings, max_length=self.max_length)
            self._plain = self._plain or Engine(self.model, None, settings)

        if self._plain is None and self._drafter is not None:
            self._scheduler.run(make)
        return self._plain or self

    def _release_if_idle(self) -> None:
        """New weights can use none of the cached prefixes, but running rows would come back."""
        if not self._scheduler.has_work():
            self._scheduler.release(keep_learned=True)

    def _set_model(self, model: Decoder) -> None:
        runner = self._scheduler.runner
        self._weights = runner.weights(self._weights.version + 1, model, self._drafter)
        if self._plain is not None:
            self._plain._set_model(model)

    def _call(
        self,
        prompts: Sequence[Prompt | Conversation],
        chat_template_kwargs: TemplateExtras = None,
        first_index: int | Sequence[int] = 0,
        **sampling: Any,
    ) -> Call:
        refuse_forked_child()
        requests = self._requests.make(prompts, chat_template_kwargs, sampling, first_index)
        return Call(self._scheduler, requests, self._weights)

    def _as_finished(self, call: Call, return_errors: bool) -> Iterator[tuple[int, Any]]:
        """A method, so that the engine lives until the first read has started the call."""
        error = None
        with closing(call.read()) as requests:
            for request in requests:
                if request.error is None or return_errors:
                    yield request.index, request.error or request.completion()
                else:
                    error = error or request.error
        if error is not None:
            raise error


def _in_order(call: Call) -> list[Completion]:
    with closing(call.read(uses_screen=False)) as requests:
        finished = {request.index: request.completion() for request in requests}
    return [finished[index] for index in range(call.size)]
