"""Values as people give them, in one form each, or refused by the setting's name."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from specjax.structures import as_python


def refusal(name: str, expected: str, value: Any) -> ValueError:
    if isinstance(value, int) and value.bit_length() > 256:  # Python may refuse to print it.
        return ValueError(f"{name} must be {expected}; got a number of {value.bit_length()} bits.")
    return ValueError(f"{name} must be {expected}; got {value!r:.80}.")


def number(name: str, value: Any, kind: type, allowed: Callable[[Any], bool], what: str) -> Any:
    value = as_python(value)
    numeric = isinstance(value, numbers.Integral if kind is int else numbers.Real)
    if numeric and not isinstance(value, bool) and allowed(value):
        with suppress(OverflowError):
            return kind(value)
    raise refusal(name, what, value)


def flag(name: str, value: Any) -> bool:
    value = as_python(value)
    if value is not None and not isinstance(value, bool):
        raise refusal(name, "True or False", value)
    return bool(value)


def _token_id(name: str, value: Any) -> int:
    return number(name, value, int, lambda x: x >= 0, "a token id, an integer of at least 0")


def several(value: Any) -> list[Any]:
    """The items of a collection. A lone item counts as one, and `None` as none."""
    value = as_python(value)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    return [] if value is None else [value]


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(dict.fromkeys(_token_id(f"Each of {name}", x) for x in several(value)))


def stop_strings(name: str, value: Any) -> tuple[str, ...]:
    strings = several(value)
    if not all(isinstance(string, str) and string for string in strings):
        raise refusal(name, "a string or a list of strings, none of them empty", value)
    return tuple(strings)


def biases(name: str, value: Any) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise refusal(name, "a dictionary from token id to number", value)
    checked = {}
    for key, bias in value.items():
        # JSON has only strings for keys.
        key = int(key) if isinstance(key, str) and key.isdecimal() else key
        checked[_token_id(f"Each key of {name}", key)] = number(
            f"{name}[{key}]", bias, float, lambda x: x < 1e30, "a finite number or -inf"
        )
    return checked
