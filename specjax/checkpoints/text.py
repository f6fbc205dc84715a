"""An answer's text, built token by token and cut at the first stop string."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from specjax.checkpoints.tokenizer import IncrementalDecoder, Tokenizer


class TextBuilder:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        stops: Sequence[str],
        context: Sequence[int],
        skip_special_tokens: bool = True,
    ) -> None:
        self.text = ""
        self._stops, self._searched = stops, 0
        self._tokenizer, self._context = tokenizer, context
        self._pieces: list[str] = []

    @cached_property
    def _decoder(self) -> IncrementalDecoder | None:
        return self._tokenizer.incremental_decoder(self._context) if self._tokenizer else None

    def add(self, token: int, *, may_stop: bool) -> bool:
        """Appends a token. If it completes a stop string, cuts the text there and returns True."""
        self._pieces.append(self._decoder.add([token]) if self._decoder else "")
        self.text += self._pieces[-1]
        known = self.text + (self._decoder.held() if self._decoder and self._stops else "")
        starts = (known.find(stop, max(self._searched - len(stop) + 1, 0)) for stop in self._stops)
        cut = min((start for start in starts if start >= 0 and may_stop), default=None)
        self._searched = len(known)
        if cut is not None:
            self.text, starts_at = known[:cut], accumulate(map(len, self._pieces[:-1]), initial=0)
            self._pieces = [self.text[start:end] for start, end in pairwise([*starts_at, None])]
        return cut is not None

    def finish(self, tokens: Sequence[int], *, stop_token: bool) -> None:
        """Appends the last tokens, a `stop_token` without text, and any unfinished character."""
        pieces = self._decoder.pieces(tokens) if self._decoder else [""] * len(tokens)
        rest = self._decoder.flush() if self._decoder else ""
        self._pieces += pieces + [""] * stop_token
        self._pieces[-1] += rest
        self.text += "".join(pieces) + rest

    def settled(self) -> str:
        """The text without an ending that may yet turn out to start a stop string."""
        starts = (
            size
            for stop in self._stops
            for size in range(1, len(stop))
            if self.text.endswith(stop[:size])
        )
        return self.text[: len(self.text) - max(starts, default=0)]

    def pieces(self) -> list[str]:
        return list(self._pieces)
