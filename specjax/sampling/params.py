"""A request's sampling settings, their checks, and the model's defaults."""

import dataclasses
import difflib
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from specjax.sampling import checks, defaults

GREEDY_BELOW = 1e-5
MAX_SAMPLES = 65_536


class Unset(enum.Enum):
    """Marks a setting that is left to the model, as opposed to `None`, which turns it off."""

    UNSET = enum.auto()


UNSET: Any = Unset.UNSET

_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_new_tokens": (int, lambda x: x >= 1, "an integer of at least 1"),
    "min_new_tokens": (int, lambda x: x >= 0, "an integer of at least 0"),
    "temperature": (float, lambda x: 0 <= x < 1e30, "a finite number of at least 0"),
    "top_k": (int, lambda x: x >= -1, "an integer of at least 1, or 0, -1 or None for no limit"),
    "top_p": (float, lambda x: 0 < x <= 1, "a number above 0 and at most 1"),
    "min_p": (float, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "repetition_penalty": (float, lambda x: 1e-30 < x < 1e30, "a finite number above 0"),
    "presence_penalty": (float, lambda x: abs(x) < 1e30, "a finite number"),
    "frequency_penalty": (float, lambda x: abs(x) < 1e30, "a finite number"),
    "seed": (int, lambda x: x >= 0, "an integer of at least 0, or None for fresh randomness"),
    "n": (int, lambda x: 1 <= x <= MAX_SAMPLES, f"an integer from 1 to {MAX_SAMPLES}"),
    "logprobs": (int, lambda x: x >= 0, "the number of alternatives to list, 0 or more"),
}

OTHER_LIBRARIES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_length": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "do_sample": "temperature",
    "num_return_sequences": "n",
    "stop_strings": "stop",
    "eos_token_id": "stop_token_ids",
    "sequence_bias": "logit_bias",
    "suppress_tokens": "logit_bias",
    "bad_words_ids": "logit_bias",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class SamplingParams:
    """How one request is sampled and when it ends.

    A setting that is left out takes the value in the model's `generation_config.json`, if any.
    `None` turns it off. A bad value or an unknown name raises `ValueError`.

    Attributes:
        max_new_tokens: The most tokens to generate. Without it, only `max_length` limits them.
        min_new_tokens: No stop token can be chosen before this many others.
        temperature: Divides the logits. 0 is greedy.
        top_k: Keeps the `k` most likely tokens. 0 and -1 keep all.
        top_p: Keeps the fewest most likely tokens whose probabilities sum to at least this.
        min_p: Keeps tokens at least this share as likely as the best one.
        repetition_penalty: Divides the positive logits of tokens in the prompt or the output, and
            multiplies the negative ones.
        presence_penalty: Is subtracted from the logits of tokens in the output.
        frequency_penalty: Is subtracted once for each time that a token is in the output.
        logit_bias: Numbers to add to logits, by token id. `-inf` bans a token.
        seed: Fixes sampled tokens, whatever the drafter, draft length or batch.
        n: The number of samples of each prompt.
        stop: One or several strings that end the text and are left out of it.
        stop_token_ids: Tokens that end the request, besides the model's own end tokens.
        ignore_eos: Whether to go on past the model's own end tokens and stop strings.
        logprobs: Report each new token's log-probability, and this many best alternatives.
        logprobs_mode: `"raw"` for the model's own, or `"processed"` for those sampled from.
        prompt_logprobs: Whether to report each prompt token's log-probability.
        skip_special_tokens: Whether to leave special tokens out of the text.
    """

    max_new_tokens: int | None = UNSET
    min_new_tokens: int | None = UNSET
    temperature: float | None = UNSET
    top_k: int | None = UNSET
    top_p: float | None = UNSET
    min_p: float | None = UNSET
    repetition_penalty: float | None = UNSET
    presence_penalty: float | None = UNSET
    frequency_penalty: float | None = UNSET
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    logprobs_mode: str = "raw"
    prompt_logprobs: bool = False
    skip_special_tokens: bool = True

    def __new__(cls, **settings: Any) -> Self:
        names = [setting.name for setting in dataclasses.fields(cls)]
        for name in settings:
            if name not in names:
                nearest = difflib.get_close_matches(OTHER_LIBRARIES.get(name, name), names, 1)
                hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Use {', '.join(names)}."
                raise ValueError(f"Unknown sampling setting {name!r}. {hint}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        checked = {name: _in_range(name, getattr(self, name)) for name in _RANGES} | {
            "logit_bias": checks.biases("logit_bias", self.logit_bias),
            "stop": checks.stop_strings("stop", self.stop),
            "stop_token_ids": checks.token_ids("stop_token_ids", self.stop_token_ids),
            "ignore_eos": checks.flag("ignore_eos", self.ignore_eos),
            "prompt_logprobs": checks.flag("prompt_logprobs", self.prompt_logprobs),
            "skip_special_tokens": checks.flag("skip_special_tokens", self.skip_special_tokens),
        }
        vars(self).update(checked, n=checked["n"] or 1)
        if self.logprobs_mode not in ("raw", "processed"):
            raise checks.refusal("logprobs_mode", "'raw' or 'processed'", self.logprobs_mode)
        least, most = self.min_new_tokens, self.max_new_tokens
        if isinstance(least, int) and isinstance(most, int) and least > most:
            raise checks.refusal("min_new_tokens", f"at most max_new_tokens ({most})", least)

    def __repr__(self) -> str:
        given = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return f"SamplingParams({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in given)})"

    def resolve(
        self, generation_config: Mapping[str, Any], vocab_size: int, eos_ids: Iterable[int] = ()
    ) -> "ResolvedParams":
        """These settings for one model, with every default filled in and token ids checked.

        In the result a greedy request has temperature 0 and no filter, a setting that is off has
        its neutral value, and `stop_token_ids` holds the model's end tokens unless ignored.
        """
        self._check_vocabulary(vocab_size)
        values = {name: self._value(name, generation_config) for name in defaults.OFF}
        self._check_defaults(generation_config)
        samples = (
            defaults.stated(generation_config, "do_sample", checks.flag)
            or self._asks_for_sampling()
        )
        if not samples or values["temperature"] < GREEDY_BELOW:
            values.update(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0)
        else:
            defaults.refuse_unsupported(generation_config, defaults.UNSUPPORTED_FILTERS)
        if not 0 < values["top_k"] < vocab_size:
            values["top_k"] = 0
        if values["max_new_tokens"] and values["min_new_tokens"] > values["max_new_tokens"]:
            # One of the two is the model's default, and gives way to the caller's.
            given = self.min_new_tokens if self.max_new_tokens is UNSET else self.max_new_tokens
            given = values["max_new_tokens"] if given is UNSET else given
            values.update(min_new_tokens=given, max_new_tokens=given)
        eos_ids = tuple(eos_ids)
        stop_ids = (*self.stop_token_ids, *(() if self.ignore_eos else eos_ids))
        if not self.ignore_eos:
            stated = defaults.stated(generation_config, "stop_strings", checks.stop_strings)
            values["stop"] = tuple(dict.fromkeys((*self.stop, *stated)))
        if stated := defaults.model_bias(generation_config, vocab_size, eos_ids):
            values["logit_bias"] = stated | dict(self.logit_bias or {})
        biases = values.get("logit_bias", self.logit_bias) or {}
        banned = {token for token, bias in biases.items() if bias <= -1e30}
        if len(banned.union(stop_ids if values["min_new_tokens"] else ())) >= vocab_size:
            raise ValueError(
                "logit_bias bans every token, or all that min_new_tokens allows; leave one."
            )
        uncounted = self.max_new_tokens is UNSET and values["max_new_tokens"] is None
        if uncounted and generation_config.get("max_length") is not None:
            values["total_length"] = defaults.stated(
                generation_config, "max_length", defaults.length
            )
        values["stop_token_ids"] = stop_ids
        return ResolvedParams(**vars(self) | values)

    def _check_defaults(self, generation_config: Mapping[str, Any]) -> None:
        defaults.check_generation_config(generation_config)
        if self.n == 1:
            defaults.refuse_unsupported(generation_config, {"num_return_sequences": (None, 1)}, "n")
        if self.min_new_tokens is UNSET and generation_config.get("min_new_tokens") is None:
            # It counts the prompt, which has a token at least.
            defaults.refuse_unsupported(
                generation_config, {"min_length": (None, 0, 1)}, "min_new_tokens"
            )

    def _value(self, name: str, generation_config: Mapping[str, Any]) -> Any:
        value = getattr(self, name)
        if value is UNSET:
            try:
                value = _in_range(name, generation_config.get(name))
            except ValueError as error:
                raise ValueError(f"generation_config.json: {error} Pass {name}=.") from None
        return defaults.OFF[name] if value is None else value

    def _asks_for_sampling(self) -> bool:
        given = (self.temperature, self.top_p, self.min_p)
        return (
            self.n > 1
            or self.top_k not in (UNSET, None, 0, -1)
            or any(value not in (UNSET, None) for value in given)
        )

    def _check_vocabulary(self, vocab_size: int) -> None:
        bias = self.logit_bias or {}
        for name, ids in (("logit_bias", bias), ("stop_token_ids", self.stop_token_ids)):
            if max(ids, default=0) >= vocab_size:
                expected = f"ids of the vocabulary, 0 to {vocab_size - 1}"
                raise ValueError(f"{name} must hold {expected}; got {max(ids)}.")
        if (self.logprobs or 0) > vocab_size:
            raise checks.refusal(
                "logprobs", f"at most the vocabulary size, {vocab_size}", self.logprobs
            )


@dataclass(frozen=True, kw_only=True, repr=False)
class ResolvedParams(SamplingParams):
    total_length: int | None = None
    """The model's limit on prompt and answer together, where no `max_new_tokens` replaces it."""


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


def _in_range(name: str, value: Any) -> Any:
    return value if value is None or value is UNSET else checks.number(name, value, *_RANGES[name])
