"""A request's sampling settings, their checks, and the model's defaults."""

import dataclasses
import difflib
import enum
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from specjax.structures import as_python

GREEDY_BELOW = 1e-5
MAX_SAMPLES = 65_536


class Unset(enum.Enum):
    """Marks a setting that is left to the model, as opposed to `None`, which turns it off."""

    UNSET = enum.auto()


UNSET: Any = Unset.UNSET

# What `generation_config.json` may state, and the value at which each setting does nothing.
_OFF = {
    "max_new_tokens": None,
    "min_new_tokens": 0,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}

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

_OTHER_LIBRARIES = {
    "max_tokens": "max_new_tokens",
    "max_length": "max_new_tokens",
    "do_sample": "temperature",
    "num_return_sequences": "n",
    "stop_strings": "stop",
    "eos_token_id": "stop_token_ids",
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
        seed: Fixes the tokens, whatever the drafter, draft length or batch.
        n: The number of samples of each prompt.
        stop: One or several strings that end the text and are left out of it.
        stop_token_ids: Tokens that end the request, besides the model's own end tokens.
        ignore_eos: Whether to go on past the model's own end tokens.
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
                nearest = difflib.get_close_matches(_OTHER_LIBRARIES.get(name, name), names, 1)
                hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Use {', '.join(names)}."
                raise ValueError(f"Unknown sampling setting {name!r}. {hint}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        checked = {name: _in_range(name, getattr(self, name)) for name in _RANGES} | {
            "logit_bias": _bias(self.logit_bias),
            "stop": _stop_strings(self.stop),
            "stop_token_ids": _stop_ids(self.stop_token_ids),
            "ignore_eos": _flag("ignore_eos", self.ignore_eos),
            "prompt_logprobs": _flag("prompt_logprobs", self.prompt_logprobs),
            "skip_special_tokens": _flag("skip_special_tokens", self.skip_special_tokens),
        }
        vars(self).update(checked, n=checked["n"] or 1)
        if self.logprobs_mode not in ("raw", "processed"):
            raise _refusal("logprobs_mode", "'raw' or 'processed'", self.logprobs_mode)
        least, most = self.min_new_tokens, self.max_new_tokens
        if isinstance(least, int) and isinstance(most, int) and least > most:
            raise _refusal("min_new_tokens", f"at most max_new_tokens ({most})", least)

    def __repr__(self) -> str:
        given = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return f"SamplingParams({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in given)})"

    def resolve(
        self, generation_config: Mapping[str, Any], vocab_size: int, eos_ids: Iterable[int] = ()
    ) -> Self:
        """These settings for one model, with every default filled in and token ids checked.

        In the result a greedy request has temperature 0 and no filter, a setting that is off has
        its neutral value, and `stop_token_ids` holds the model's end tokens unless ignored.
        """
        self._check_vocabulary(vocab_size)
        values = {name: self._value(name, generation_config) for name in _OFF}
        samples = generation_config.get("do_sample") or self._asks_for_sampling()
        if not samples or values["temperature"] < GREEDY_BELOW:
            values.update(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0)
        if not 0 < values["top_k"] < vocab_size:
            values["top_k"] = 0
        if values["max_new_tokens"] and values["min_new_tokens"] > values["max_new_tokens"]:
            # One of the two is the model's default, and gives way to the caller's.
            given = self.min_new_tokens if self.max_new_tokens is UNSET else self.max_new_tokens
            given = values["max_new_tokens"] if given is UNSET else given
            values.update(min_new_tokens=given, max_new_tokens=given)
        stop_ids = (*self.stop_token_ids, *(() if self.ignore_eos else eos_ids))
        banned = {token for token, bias in (self.logit_bias or {}).items() if bias == -math.inf}
        if len(banned.union(stop_ids if values["min_new_tokens"] else ())) >= vocab_size:
            raise ValueError(
                "logit_bias bans every token, or all that min_new_tokens allows; leave one."
            )
        return dataclasses.replace(self, **values, stop_token_ids=stop_ids)

    def _value(self, name: str, generation_config: Mapping[str, Any]) -> Any:
        value = getattr(self, name)
        if value is UNSET:
            try:
                value = _in_range(name, generation_config.get(name))
            except ValueError as error:
                raise ValueError(f"generation_config.json: {error} Pass {name}=.") from None
        return _OFF[name] if value is None else value

    def _asks_for_sampling(self) -> bool:
        given = (self.temperature, self.top_p, self.min_p, self.seed)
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
            raise _refusal("logprobs", f"at most the vocabulary size, {vocab_size}", self.logprobs)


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


def _refusal(name: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"{name} must be {expected}; got {value!r:.80}.")


def _number(name: str, value: Any, kind: type, allowed: Callable[[Any], bool], what: str) -> Any:
    value = as_python(value)
    numeric = isinstance(value, numbers.Integral if kind is int else numbers.Real)
    if not numeric or isinstance(value, bool) or not allowed(value):
        raise _refusal(name, what, value)
    return kind(value)


def _in_range(name: str, value: Any) -> Any:
    return value if value is None or value is UNSET else _number(name, value, *_RANGES[name])


def _flag(name: str, value: Any) -> bool:
    value = as_python(value)
    if value is not None and not isinstance(value, bool):
        raise _refusal(name, "True or False", value)
    return bool(value)


def _token_id(name: str, value: Any) -> int:
    return _number(name, value, int, lambda x: x >= 0, "a token id, an integer of at least 0")


def _several(value: Any) -> list[Any]:
    """The items of a collection. A lone item counts as one, and `None` as none."""
    value = as_python(value)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    return [] if value is None else [value]


def _stop_ids(value: Any) -> tuple[int, ...]:
    return tuple(dict.fromkeys(_token_id("Each of stop_token_ids", x) for x in _several(value)))


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = _several(value)
    if not all(isinstance(string, str) and string for string in strings):
        raise _refusal("stop", "a string or a list of strings, none of them empty", value)
    return tuple(strings)


def _bias(value: Any) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise _refusal("logit_bias", "a dictionary from token id to number", value)
    checked = {}
    for key, bias in value.items():
        # JSON has only strings for keys.
        key = int(key) if isinstance(key, str) and key.isdecimal() else key
        checked[_token_id("Each key of logit_bias", key)] = _number(
            f"logit_bias[{key}]", bias, float, lambda x: x < 1e30, "a finite number or -inf"
        )
    return checked
