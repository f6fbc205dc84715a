"""Text to token ids and back."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import tokenizers

from specjax.checkpoints import templates
from specjax.checkpoints.chat import Messages, render_chat
from specjax.checkpoints.files import TOKENIZER, TOKENIZER_CONFIG, Checkpoint, read_text
from specjax.checkpoints.tokenizer_settings import apply_settings


class Tokenizer:
    """A checkpoint's `tokenizer.json`, with its special tokens and chat templates."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str] | None = None,
        chat_templates: Mapping[str, str] | None = None,
    ) -> None:
        # A prompt is never cut or padded, whatever was set when the file was saved.
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.special_tokens = dict(special_tokens or {})
        self.chat_templates = dict(chat_templates or {})
        self.known_pieces: dict[bool, dict[int, str]] = {True: {}, False: {}}
        """Tokens' text as it was found in the middle of an answer, by `skip_special_tokens`."""

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "Tokenizer | None":
        """The checkpoint's tokenizer, or None if it has no `tokenizer.json`."""
        path = checkpoint.find(TOKENIZER)
        if not path.exists():
            return None
        text = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises no narrower type.
            raise ValueError(f"{path} is not a valid tokenizer: {error}") from None
        # An adapter's settings replace those of its base model as a whole.
        sources = [checkpoint, checkpoint.base] if checkpoint.base else [checkpoint]
        source = next((s for s in sources if (s.folder / TOKENIZER_CONFIG).exists()), checkpoint)
        named = (templates.read_templates(s, s.optional_json(TOKENIZER_CONFIG)) for s in sources)
        return cls(*apply_settings(backend, source), next(filter(None, named), {}))

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_templates)

    @cached_property
    def special_texts(self) -> list[str]:
        """Of the tokens that `skip_special_tokens` leaves out."""
        added = self.backend.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special]

    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab()

    def special_token_id(self, role: str) -> int | None:
        """The id of the token in a role such as `"mask_token"` or `"eos_token"`."""
        token = self.special_tokens.get(role)
        return None if token is None else self.backend.token_to_id(token)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            return self.backend.encode(text, add_special_tokens=add_special_tokens).ids
        except (TypeError, UnicodeError):
            raise ValueError(f"the text {text!r:.80} is not a string of valid Unicode") from None

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        return self.backend.decode(list(map(int, token_ids)), skip_special_tokens)

    def render_chat(
        self, messages: Messages, add_generation_prompt: bool = True, **extras: Any
    ) -> str:
        """The conversation as the model's text. `extras` are variables such as `tools`."""
        named, special = self.chat_templates, self.special_tokens
        return render_chat(named, special, messages, add_generation_prompt, extras)

    def encode_chat(
        self, messages: Messages, add_generation_prompt: bool = True, **extras: Any
    ) -> list[int]:
        # The template writes any BOS token itself.
        text = self.render_chat(messages, add_generation_prompt, **extras)
        return self.encode(text, add_special_tokens=False)

    def incremental_decoder(
        self, context: Sequence[int] = (), skip_special_tokens: bool = True
    ) -> "IncrementalDecoder":
        """A decoder for the tokens that follow `context`, such as a prompt."""
        return IncrementalDecoder(self, context, skip_special_tokens)


_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class IncrementalDecoder:
    """Turns tokens into text as they come, holding back the bytes of an unfinished character.

    A token's text can depend on the one before, so each is decoded after the last piece's tokens.
    The library's `DecodeStream` does the same, but cannot give up what it holds at the end.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), skip_special_tokens: bool = True
    ) -> None:
        self._decode = partial(tokenizer.backend.decode, skip_special_tokens=skip_special_tokens)
        self._known = tokenizer.known_pieces[skip_special_tokens]
        # The shortest end of the context that is whole characters.
        ends = (list(map(int, context[-size:])) for size in range(1, 9))
        self._context = next((end for end in ends if _is_whole(self._decode(end))), [])
        self._pending: list[int] = []

    def add(self, token_ids: Iterable[int]) -> str:
        """The text that these tokens complete; it may be empty."""
        pieces = []
        for token in token_ids:
            self._pending.append(int(token))
            piece = self._pending_text()
            if _is_whole(piece):
                pieces.append(piece)
                self._context, self._pending = self._pending, []
        return "".join(pieces)

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        """What `add` gives for each token, but faster: known pieces, if the whole text agrees."""
        known, start = self._known, (self._context, list(self._pending))
        pieces = []
        for index, token in enumerate(token_ids):
            usual = index > 0 and not self._pending and bool(self._context)
            if usual and (piece := known.get(token)):
                self._context = [token]
            elif (piece := self.add([token])) and usual:
                known[token] = piece
            pieces.append(piece)
        whole = self._decode([*start[0], *start[1], *token_ids])
        if whole == self._decode(start[0]) + "".join(pieces) + self._pending_text():
            return pieces
        self._context, self._pending = start
        return [self.add([token]) for token in token_ids]

    def held(self) -> str:
        """The whole characters that are held back with an unfinished one."""
        return self._pending_text().rstrip(_UNFINISHED) if self._pending else ""

    def flush(self) -> str:
        """What is still held back when no more tokens come."""
        piece, self._pending = self._pending_text(), []
        return piece

    def _pending_text(self) -> str:
        before = self._decode(self._context)
        text = self._decode(self._context + self._pending)
        # Byte-fallback decoders blank a whole run of bytes when its end is not valid UTF-8.
        return text[len(before) :] if text.startswith(before) else self._decode(self._pending)


def _is_whole(text: str) -> bool:
    return bool(text) and not text.endswith(_UNFINISHED)
