"""An answer's text as it is accepted."""

from collections.abc import Generator, Iterator
from typing import Any

from specjax.decoding.completion import Completion
from specjax.decoding.request import Request


class Stream(Iterator[str]):
    """Pieces of text that join to `completion.text`. No piece splits a character."""

    def __init__(self, request: Request, progress: Generator[Any, None, None]) -> None:
        self._request, self._progress = request, progress
        self._sent = 0

    @property
    def completion(self) -> Completion | None:
        """The whole answer with its statistics, once it has ended."""
        return self._request.completion() if self._request.finish_reason else None

    @property
    def from_draft(self) -> list[bool]:
        """For each character given out so far, whether its token was an accepted draft."""
        tokens = zip(self._request.text.pieces(), self._request.from_draft)
        return [flag for piece, flag in tokens for _ in piece][: self._sent]

    def __next__(self) -> str:
        request = self._request
        for _ in self._progress:
            text = request.text.text if request.finish_reason else request.text.settled()
            if piece := text[self._sent :]:
                self._sent = len(text)
                return piece
        raise StopIteration

    def close(self) -> None:
        """Ends the answer early. Dropping the stream does the same."""
        self._progress.close()
