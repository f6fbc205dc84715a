"""How much to draft, and so which program runs each step.

One rule decides: work is done if it promises more tokens than the engine would otherwise make in
its time. Within a step, that is a price for each draft. Between steps, it is the choice of the
fastest program, with plain decoding among them.
"""

from collections.abc import Callable, Generator, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from operator import le
from typing import NamedTuple

import numpy as np

from specjax.decoding.sizes import Sizes, StepShape, tree_sizes
from specjax.drafters import Members, Mixture
from specjax.sampling import SamplingNeeds

# The choice of program is a bandit with discounted evidence (Garivier and Moulines, 2011).
OPTIMISM = 2.0  # The tokens that a program may lose before it is rested.
RUNNING_MEMORY, RESTING_MEMORY = 64, 512  # In steps.
HOPELESS_PRICE = 0.75  # Where even the first draft costs this many tokens, none is tried.
HEADROOM = 2  # Of a stand-in's blocks and width, where attention's work is static.

TIMED_TOKENS = (1, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_SWEEPS = 3


class Load(NamedTuple):
    """What the next step must serve, on the busiest replica."""

    rows: int
    decoding: int
    unread: int
    longest: int
    needs: SamplingNeeds
    blocks: int = 0


class Extent(NamedTuple):
    """What a program must have room for on the busiest replica, by the names of `StepShape`."""

    rows: int
    blocks: int
    width: int

    def fits(self, shapes: Iterable[StepShape]) -> bool:
        return any(all(map(le, self, (s.rows, s.blocks, s.width))) for s in shapes)


class CostCurve:
    """The cost of a target pass by its tokens, with 1 for one: the convex hull of some timings."""

    def __init__(self, seconds: Mapping[int, float]) -> None:
        tokens, times = np.array(sorted(seconds.items())).T
        # Noise only ever adds time, so no pass costs more than a larger one was seen to.
        times = np.minimum.accumulate(times[::-1])[::-1] / times.min()
        corners, self._last_slope = [0], 0.0
        while (at := corners[-1]) < len(tokens) - 1:
            slopes = (times[at + 1 :] - times[at]) / (tokens[at + 1 :] - tokens[at])
            corners.append(at + 1 + int(slopes.argmin()))
            self._last_slope = slopes.min()
        self._tokens, self._times = tokens[corners], times[corners]

    def __call__(self, tokens: int | np.ndarray) -> np.ndarray:
        beyond = self._last_slope * np.maximum(tokens - self._tokens[-1], 0)
        return np.interp(tokens, self._tokens, self._times) + beyond

    @staticmethod
    def measure(seconds_of: Callable[[int], float]) -> Generator[None, None, dict[int, float]]:
        """Times ever larger passes until arithmetic sets their cost. Yields after each."""
        seconds: dict[int, float] = {}
        for _ in range(_SWEEPS):
            for count in TIMED_TOKENS:
                seconds[count] = min(seconds_of(count), seconds.get(count, np.inf))
                yield
                if seconds[count] > 2.5 * seconds[1] and count > 8:
                    break
        return seconds


@dataclass
class _Arm:
    """A program's recent tokens per row, and their time in seconds per unit of the cost curve."""

    tokens: float = 0.0
    time: float = 0.0


class Budget:
    """Chooses among the programs that are ready, and names those that would be better.

    A `fixed` budget always drafts in full, and an `untimed` one does with its smallest trees.
    """

    def __init__(self, sizes: Sizes, drafter: Mixture | None, fixed: bool, untimed: bool) -> None:
        self._sizes, self._fixed = sizes, fixed
        self._line_ups = drafter.line_ups() if drafter and sizes.max_drafts else []
        self.adapts = bool(self._line_ups) and not (fixed or untimed)
        self._arms: dict[tuple[int, int, Members], _Arm] = {}
        self._shapes: dict[Hashable, list[StepShape]] = {}
        self.chunk = sizes.chunk
        # An accelerator computes a program's padding too. A CPU's curve is a guess until measured.
        self.set_curve(CostCurve({1: 1, 4: 1, 32: 3} if self._sizes.on_cpu else {1: 1}))

    def set_curve(self, curve: CostCurve) -> None:
        self.curve, rows = curve, np.arange(self._sizes.rows + 1)
        self._first_prices = (rows * (curve(rows + 1) / curve(rows) - 1)).tolist()
        self._arms.clear()

    def reset(self) -> None:
        self._arms = {key: arm for key, arm in self._arms.items() if not key[-1]}

    def first_shape(self, load: Load) -> StepShape:
        """A prefill step that stands in for every other program until rows outgrow its blocks."""
        roomy = self._prefill_shape(load._replace(blocks=HEADROOM * load.blocks))
        shape = replace(roomy, width=self._sizes.lasting_width(HEADROOM * load.longest))
        return replace(shape, drafts=0, total_drafts=0) if self.adapts else shape

    def best_prefill(self, load: Load) -> StepShape:
        differs = load.rows > 1 or load.blocks
        return self._prefill_shape(load) if differs else self.first_shape(load)

    def propose_shape(self) -> StepShape:
        most, width = self._sizes.max_drafts, self._sizes.max_length
        return StepShape("propose", 1, 1, width, SamplingNeeds(), self._line_ups[0], most, most)

    def stand_ins(self, ready: Iterable[StepShape], needs: SamplingNeeds) -> list[StepShape]:
        """The programs that can take any step of rows with these needs, within their extent."""
        return list(self._usable(ready, Load(0, 0, 1, 0, needs)))

    def wishes(self, load: Load, limit: int) -> tuple[list[StepShape], list[StepShape]]:
        """The decode steps for this load, and for what it may become by the length `limit`."""
        longest = min(2 * load.longest, limit)
        later = [load._replace(longest=longest, blocks=-(-load.blocks * longest // load.longest))]
        if not self._sizes.on_cpu:  # There a batch drains sooner than a program compiles.
            each, fewer = -(-load.blocks // load.rows), (4**n for n in range(9))
            later += [load._replace(rows=n, blocks=n * each) for n in fewer if n < load.rows]
        return self._decode_shapes(load), [s for each in later for s in self._decode_shapes(each)]

    def choose(self, ready: Iterable[StepShape], load: Load) -> StepShape | None:
        """None if the rows have outgrown the blocks of every program."""
        usable = sorted(
            self._usable(ready, load),
            key=lambda s: (s.rows, s.blocks, s.width, len(s.needs.stages)),
        )
        drafts_pay = not self._is_hopeless(load)
        decoding = [s for s in usable if s.kind == "decode" and (drafts_pay or not s.drafts)]
        if decoding:
            smallest = [shape for shape in decoding if shape.rows == decoding[0].rows]
            return max(smallest, key=lambda shape: self._promise(shape, OPTIMISM))
        best = self._prefill_shape(load)
        return min(
            (shape for shape in usable if shape.kind == "prefill"),
            key=lambda shape: (
                load.decoding > 0 and bool(shape.drafts) != bool(best.drafts),
                shape.members != best.members,
                shape.reads != best.reads,
            ),
            default=None,
        )

    def prices(self, shape: StepShape, load: Load) -> np.ndarray:
        """The tokens that the engine makes in the time that each further draft adds to a pass."""
        if not (self.adapts and shape.drafts and load.decoding) or shape.kind == "propose":
            return np.full(shape.total_drafts, -1, np.float32)
        tokens = min(load.decoding + load.unread, shape.reads)
        marginal = np.diff(self.curve(tokens + np.arange(shape.total_drafts + 1)))
        rate = self._speedup(shape.rows) * load.decoding / self.curve(load.decoding)
        return (rate * marginal).astype(np.float32)

    def record(self, shape: StepShape, rows: int, tokens: float, seconds: float) -> None:
        """Takes note that a decode step gave each of `rows` rows `tokens` on average."""
        ran = self._arms.setdefault(_arm_key(shape), _Arm())
        for arm in self._arms.values():
            kept = 1 - 1 / (RUNNING_MEMORY if arm is ran else RESTING_MEMORY)
            arm.tokens, arm.time = kept * arm.tokens + 1e-9, kept * arm.time + 1e-9 * seconds
        ran.tokens += tokens
        ran.time += seconds / float(self.curve(rows))

    def _promise(self, shape: StepShape, optimism: float) -> tuple[float, int, int]:
        """A program's speed as far as it can be hoped for. Untried ones come first."""
        arm = self._arms.get(_arm_key(shape))
        # All the members together yield most and vary most, so bad luck must not rest them long.
        is_everyone = shape.members in self._line_ups[:1]
        doubt = optimism * self._speedup(shape.rows) ** (2 * is_everyone)
        speed = (arm.tokens + doubt) / arm.time if arm else np.inf if optimism else 0.0
        return speed, len(shape.members), -shape.total_drafts

    def _speedup(self, rows: int) -> float:
        """Of the fastest program for so many rows over plain decoding."""
        if (plain := self._arms.get((rows, 0, ()))) is None:
            return 1.0
        speeds = (arm.tokens / arm.time for key, arm in self._arms.items() if key[0] == rows)
        return max(speeds) * plain.time / plain.tokens

    def _is_hopeless(self, load: Load) -> bool:
        return not self._line_ups or (
            self.adapts and self._first_prices[load.rows] >= HOPELESS_PRICE
        )

    def _usable(self, ready: Iterable[StepShape], load: Load) -> Iterable[StepShape]:
        width = self._sizes.width_bucket(load.longest)
        needs = {"prefill": self._static(load.needs, "prefill")}
        needs |= {} if load.unread else {"decode": self._static(load.needs, "decode")}
        for shape in ready:
            fits = shape.kind in needs and shape.rows >= load.rows and shape.width >= width
            if fits and shape.blocks >= load.blocks and shape.needs.covers(needs[shape.kind]):
                yield shape

    def _static(self, needs: SamplingNeeds, kind: str) -> SamplingNeeds:
        """What a program must be compiled for. Where branches are free, each has all stages."""
        stages = needs.stages if kind == "prefill" else needs.stages - {"prompt logprobs"}
        return needs._replace(stages=frozenset() if self._sizes.branches else stages)

    def _decode_shapes(self, load: Load) -> list[StepShape]:
        rows, width = self._sizes.row_bucket(load.rows), self._sizes.width_bucket(load.longest)
        blocks = self._sizes.block_bucket(rows, load.blocks)
        key = rows, width, blocks, self._static(load.needs, "decode"), self._is_hopeless(load)
        if key not in self._shapes:
            self._shapes[key] = self._list_shapes(*key)
        return self._shapes[key]

    def _list_shapes(
        self, rows: int, width: int, blocks: int, needs: SamplingNeeds, hopeless: bool
    ) -> list[StepShape]:
        plain = StepShape("decode", rows, rows, width, needs, blocks=blocks)
        if hopeless:
            return [plain]

        def drafting(members: Members, drafts: int, total: int) -> StepShape:
            return replace(plain, members=members, drafts=drafts, total_drafts=total)

        (everyone, *fewer), most = self._line_ups, self._sizes.max_drafts
        small, *larger = tree_sizes(rows, most, self._sizes.on_cpu)
        if not self.adapts:
            drafts = most if self._fixed else small[0]
            return [drafting(everyone, drafts, rows * drafts)]
        others = [drafting(everyone, *size) for size in larger]
        others += [drafting(members, *small) for members in fewer]
        return [drafting(everyone, *small), plain, *others]

    def _prefill_shape(self, load: Load) -> StepShape:
        """Chunks of prompts, beside which the other rows draft as they do best."""
        shapes = self._decode_shapes(load)
        tried = _arm_key(shapes[0]) in self._arms
        best = max(shapes, key=lambda shape: self._promise(shape, 0)) if tried else shapes[0]
        if self.adapts and best.rows == 1:
            best = replace(best, drafts=0, total_drafts=0)
        reads = max(self.chunk if load.unread > 256 else min(self.chunk, 256), 2 * best.rows)
        return replace(best, kind="prefill", reads=reads, needs=self._static(load.needs, "prefill"))


def _arm_key(shape: StepShape) -> tuple[int, int, Members]:
    return shape.rows, shape.total_drafts, shape.members
