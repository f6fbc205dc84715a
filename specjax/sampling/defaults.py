"""The keys of `generation_config.json`, each obeyed or refused."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specjax.sampling import checks

# The keys that are sampling settings too, and the value at which each does nothing.
OFF = {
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

# Keys that no setting stands for, and their values that do nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = dict.fromkeys(
    ("num_beams", "num_beam_groups", "encoder_repetition_penalty", "guidance_scale"), (None, 1)
) | dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), (None,))
_UNSUPPORTED |= dict.fromkeys(
    (
        "no_repeat_ngram_size",
        "encoder_no_repeat_ngram_size",
        "begin_suppress_tokens",
        "exponential_decay_length_penalty",
        "force_words_ids",
        "constraints",
        "penalty_alpha",
        "dola_layers",
        "watermarking_config",
        "token_healing",
        "max_time",
    ),
    (None, 0, []),
)
UNSUPPORTED_FILTERS = {
    "typical_p": (None, 1),
    "epsilon_cutoff": (None, 0),
    "eta_cutoff": (None, 0),
    "top_h": (None,),
}
GENERATION_KEYS = (
    *OFF,
    *("do_sample", "eos_token_id", "stop_strings", "max_length", "min_length"),
    *("suppress_tokens", "bad_words_ids", "sequence_bias", "num_return_sequences"),
    *_UNSUPPORTED,
    *UNSUPPORTED_FILTERS,
)


def check_generation_config(generation_config: Mapping[str, Any]) -> None:
    """Refuses the keys that no request could obey."""
    refuse_unsupported(generation_config, _UNSUPPORTED)
    model_bias(generation_config, 0, ())


def _model_refusal(key: str, problem: str, setting: str | None = None) -> ValueError:
    return ValueError(
        f"generation_config.json: {problem} {f'Pass {setting}=, or load' if setting else 'Load'}"
        f" the model with generation_config={{{key!r}: None}}, or remove the key from that file."
    )


def refuse_unsupported(
    generation_config: Mapping[str, Any], neutral: Mapping[str, Any], setting: str | None = None
) -> None:
    for key, harmless in neutral.items():
        if (value := generation_config.get(key)) not in harmless:
            raise _model_refusal(key, f"{key} is {value!r:.80}, which is not supported.", setting)


def stated(generation_config: Mapping[str, Any], key: str, read: Callable[[str, Any], Any]) -> Any:
    try:
        return read(key, generation_config.get(key))
    except ValueError as error:
        raise _model_refusal(key, str(error)) from None


def model_bias(
    generation_config: Mapping[str, Any], vocab_size: int, eos_ids: Sequence[int]
) -> dict[int, float]:
    biases = stated(generation_config, "sequence_bias", _sequence_bias)
    # transformers never takes an end token for a bad word.
    banned = [t for t in stated(generation_config, "bad_words_ids", _words) if t not in eos_ids]
    banned += stated(generation_config, "suppress_tokens", checks.token_ids)
    biases |= dict.fromkeys(banned, -math.inf)
    return {token: bias for token, bias in biases.items() if token < vocab_size}


def _words(name: str, value: Any) -> list[int]:
    words = [checks.token_ids(name, word) for word in checks.several(value)]
    if any(len(word) != 1 for word in words):
        raise checks.refusal(name, "about single tokens, since sequences are not supported", value)
    return [token for [token] in words]


def _sequence_bias(name: str, value: Any) -> dict[int, float]:
    pairs = list(map(checks.several, checks.several(value)))
    if any(len(pair) != 2 for pair in pairs):
        raise checks.refusal(name, "a list of pairs such as [[5], -1.0]", value)
    tokens = _words(name, [word for word, _ in pairs])
    return checks.biases(name, {token: bias for token, (_, bias) in zip(tokens, pairs)}) or {}


def length(name: str, value: Any) -> int:
    return checks.number(name, value, int, lambda x: x >= 1, "an integer of at least 1")
