"""An answer's text, built token by token and cut at the first stop string."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from specjax.checkpoints.tokenizer import IncrementalDecoder, Tokenizer


class TextBuilder:
    """A stop string that holds a special token matches even if the text leaves that token out."""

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
        self._skip_special_tokens = skip_special_tokens
        self._pieces: list[str] = []
        special = tokenizer.special_texts if tokenizer and stops and skip_special_tokens else ()
        hidden = [stop for stop in stops if any(token in stop for token in special)]
        self._unskipped = TextBuilder(tokenizer, hidden, context, False) if hidden else None
        self._ends = [(0, 0)]
        """After each token, the lengths of the unskipped text and of this one."""

    @cached_property
    def _decoder(self) -> IncrementalDecoder | None:
        if self._tokenizer is None:
            return None
        return self._tokenizer.incremental_decoder(self._context, self._skip_special_tokens)

    def add(self, token: int, *, may_stop: bool) -> bool:
        """Appends a token. If it completes a stop string, cuts the text there and returns True."""
        known, stops_at = self._extend(token)
        if self._unskipped:
            unskipped, found = self._unskipped._extend(token)
            self._ends.append((len(unskipped), len(known)))
            stops_at += map(self._own_offset, found)
        if not (stops_at and may_stop):
            return False
        starts = accumulate(map(len, self._pieces[:-1]), initial=0)
        self.text = known[: min(stops_at)]
        self._pieces = [self.text[start:end] for start, end in pairwise([*starts, None])]
        return True

    def _extend(self, token: int) -> tuple[str, list[int]]:
        """All whole characters so far, and where the stop strings start that this token ends."""
        self._pieces.append(self._decoder.add([token]) if self._decoder else "")
        self.text += self._pieces[-1]
        known = self.text + (self._decoder.held() if self._decoder and self._stops else "")
        starts = [known.find(stop, max(self._searched - len(stop) + 1, 0)) for stop in self._stops]
        self._searched = len(known)
        return known, [start for start in starts if start >= 0]

    def _own_offset(self, unskipped: int) -> int:
        index = bisect_right(self._ends, unskipped, key=lambda ends: ends[0])
        if index == len(self._ends):
            return self._ends[-1][1]
        token_end, own_end = self._ends[index]
        return max(self._ends[index - 1][1], own_end - (token_end - unskipped))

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
        end = len(self.text) - max(starts, default=0)
        if self._unskipped:
            end = min(end, self._own_offset(len(self._unskipped.settled())))
        return self.text[:end]

    def pieces(self) -> list[str]:
        return list(self._pieces)
