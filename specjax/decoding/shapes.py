"""The few static sizes for which the step is compiled."""

from dataclasses import dataclass

from specjax.hardware import hardware

MAX_DRAFTS = 128
_STEPS_PER_CALL = 16
_SHORTEST_HISTORY = 2048


@dataclass(frozen=True)
class StepShape:
    """One replica's `rows`, the flat `tokens` of a pass, and the most `drafts` of a row."""

    rows: int
    tokens: int
    drafts: int = 0
    prefills: bool = False

    @property
    def total_drafts(self) -> int:
        return min(self.rows * self.drafts, self.tokens - self.rows)

    @property
    def logits(self) -> int:
        return self.rows + self.total_drafts

    @property
    def max_steps(self) -> int:
        return 1 if self.prefills else _STEPS_PER_CALL


def row_bucket(requests: int, seats: int) -> int:
    return min(_power_of_four(requests), seats)


def history_bucket(length: int, max_length: int) -> int:
    return min(_SHORTEST_HISTORY * _power_of_four(-(-length // _SHORTEST_HISTORY)), max_length)


def fixed_shape(rows: int, drafts: int) -> StepShape:
    """Room for `drafts` in every row; 0 is plain decoding."""
    return StepShape(rows, rows * (drafts + 1), drafts)


def drafting_shapes(rows: int, most_drafts: int) -> list[StepShape]:
    """The sizes that an adaptive budget chooses among, besides plain decoding.

    One is enough on a CPU, whose kernels skip padding.
    """
    sizes = [max(32, 2 * rows)]
    if hardware() != "cpu":
        sizes.append(max(2 * sizes[0], min(32 * rows, 256)))
    shapes = []
    for tokens in sizes:
        spare = tokens - rows
        # A row may take several times its even share, since rows differ in what they can use.
        drafts = min(most_drafts, spare, max(8, 4 * spare // rows))
        shapes.append(StepShape(rows, min(tokens, rows * (drafts + 1)), drafts))
    return list(dict.fromkeys(shapes))


def prefill_shape(rows: int, unread: int, drafts: int) -> StepShape:
    """A step that reads up to `unread` prompt tokens beside the rows that decode."""
    # A CPU's arithmetic is already saturated by the small size.
    chunk = 128 if hardware() == "cpu" else 256 if unread <= 256 else 2048
    return StepShape(rows, max(chunk, 2 * rows) + rows * drafts, drafts, prefills=True)


def _power_of_four(at_least: int) -> int:
    return 4 ** (((at_least - 1).bit_length() + 1) // 2)
