"""What `tokenizer_config.json` and its kin change in a `tokenizer.json`, as in transformers 5."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from specjax.checkpoints.files import ADDED_TOKENS, SPECIAL_TOKENS, TOKENIZER_CONFIG, Checkpoint

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def apply_settings(backend: Tokenizer, checkpoint: Checkpoint) -> tuple[Tokenizer, dict[str, str]]:
    """The completed tokenizer, and its special tokens by role."""
    config = checkpoint.optional_json(TOKENIZER_CONFIG)
    older = checkpoint.optional_json(SPECIAL_TOKENS), checkpoint.optional_json(ADDED_TOKENS)
    special = _special_ids(backend)
    try:
        _set_spaces(backend, config, checkpoint.config.get("model_type"))
        roles = _add_tokens(backend, config, *older)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise ValueError(
            f"{TOKENIZER_CONFIG}, {SPECIAL_TOKENS} or {ADDED_TOKENS} of {checkpoint.name} cannot"
            f" be used: {error!r}"
        ) from None
    if special - _special_ids(backend):
        # The library goes on skipping a token that was special once.
        backend = Tokenizer.from_str(backend.to_str())
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    return backend, roles


def _special_ids(backend: Tokenizer) -> set[int]:
    return {index for index, token in backend.get_added_tokens_decoder().items() if token.special}


def _add_tokens(
    backend: Tokenizer, config: dict[str, Any], token_map: dict[str, Any], added: dict[str, int]
) -> dict[str, str]:
    listed = config.get("added_tokens_decoder")
    # The older files count only where that list, which replaced them, is absent.
    stated = config | token_map if listed is None else token_map | config
    extra = stated.get("extra_special_tokens") or []
    named = {role: token for role, token in stated.items() if role.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    roles = {role: token for role, token in named.items() if isinstance(token, str | dict)}
    others = [*(stated.get("additional_special_tokens") or [])]
    others += [] if isinstance(extra, dict) else extra
    special = [_token(token, special=True) for token in (*roles.values(), *others)]
    texts = {role: token.content for role, token in zip(roles, special)}

    present = backend.get_added_tokens_decoder()
    if listed is None:
        contents = {token.content for token in special}
        listed = {
            index: {"content": text, "special": text in contents}
            for text, index in added.items()
            if index not in present
        }
    tokens = {int(index): _token(token) for index, token in listed.items()}
    new = [token for i, token in sorted(tokens.items()) if repr(token) != repr(present.get(i))]
    for token in new:
        token.special |= token.content in texts.values()
    known = {token.content for token in (*present.values(), *new)}
    backend.add_tokens(new + [token for token in special if token.content not in known])
    return texts


def _token(stated: str | Mapping[str, Any], **fixed: bool) -> AddedToken:
    if isinstance(stated, str):
        return AddedToken(stated, **fixed)
    flags = {flag: stated[flag] for flag in _FLAGS if flag in stated}
    return AddedToken(stated["content"], **flags | fixed)


def _set_spaces(backend: Tokenizer, config: Mapping[str, Any], family: Any) -> None:
    """A few tokenizer classes take from the config where a space goes in front of a text."""
    kind = str(config.get("tokenizer_class")).removesuffix("Fast")
    prefix = config.get("add_prefix_space")
    has_bytes = getattr(backend.model, "byte_fallback", False)
    if kind == "LlamaTokenizer" and family == "llama" and has_bytes:
        # Only a legacy tokenizer also puts one after each special token.
        scheme = "never" if prefix is False else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (scheme != "never"))
    elif kind in ("GPT2Tokenizer", "Qwen2Tokenizer") and prefix is not None:
        first: Any = backend.pre_tokenizer
        parts: Any = first if isinstance(first, pre_tokenizers.Sequence) else [first]
        for step in parts:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = prefix
