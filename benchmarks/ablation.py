"""What each part of the draft budget is worth. Give it prompts that you do not evaluate on.

Engines that each lack one part take turns prompt by prompt, so a machine's drift hits all alike.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

import specjax
from benchmarks.workload import Workload, arguments, machine, print_header, print_row
from specjax.decoding.budget import Budget
from specjax.drafters import lookup, trees
from specjax.drafters.calibration import Calibration

SIZES = {"batch_size": 1, "max_length": 2048}


def without_spine(*arguments: Any, likely_path: Callable = lookup._likely_path) -> Any:
    path, suffixes = likely_path(*arguments)
    return 0 * path - 1, suffixes


# Each gives the patches under which an engine is traced and run.
WITHOUT: dict[str, Callable[[], list[Any]]] = {
    "nothing": list,
    "prices": lambda: [
        patch.object(Budget, "prices", lambda _, shape, load: np.full(shape.total_drafts, -1))
    ],
    "calibration": lambda: [patch.object(Calibration, "learn", lambda self, *_: self)],
    "choice of program": lambda: [
        patch.object(Budget, "_promise", lambda _, s, __: len(s.members))
    ],
    "stopping early": lambda: [
        patch.object(trees, "_MOST_PASSES", trees._FIXED_PASSES),
        patch.object(trees, "_TOKENS_PER_STEP", 1e-9),
    ],
    "spine": lambda: [patch.object(lookup, "_likely_path", without_spine)],
    "lesson": lambda: [patch.object(lookup, "_LESSON", 0.0)],
    "branches": lambda: [patch("specjax.hardware.BRANCHING_HARDWARE", ())],
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--drafters", nargs="+", default=["lookup", "model", "model+lookup"])
    parser.add_argument("--only", default="", help="a pattern for the parts to leave out")
    parser.add_argument("--per-task", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=80)
    parser.add_argument("--draft-tokens", type=int, help="fixed, so that tokens a step repeat")
    parser.add_argument("--top-p", type=float, help="samples at temperature 0.7 if given")
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)  # Its key cannot see the patches.
    model, workload = specjax.load_model(args.model), Workload(args.model, args.files)
    sampling = {"max_new_tokens": args.tokens, "temperature": 0}
    sampling |= {"temperature": 0.7, "top_p": args.top_p, "seed": 0} if args.top_p else {}
    parts = [part for part in WITHOUT if part == "nothing" or re.search(args.only, part)]
    cases = [(drafter, part) for drafter in args.drafters for part in parts]
    engines, stats = {}, {case: [] for case in cases}
    for prompt in [None, *(ids for _, ids in workload.spread(args.per_task))]:
        for case in cases:
            with ExitStack() as patches:
                for each in WITHOUT[case[1]]():
                    patches.enter_context(each)
                if prompt is not None:
                    stats[case].append(engines[case].generate([prompt], **sampling)[0].stats)
                    continue
                names = case[0].replace("model", args.draft_model).split("+")
                engines[case] = specjax.load(model, names, draft_tokens=args.draft_tokens, **SIZES)
                engines[case].generate([workload.warm_up], **sampling | {"max_new_tokens": 4})
                engines[case].reset()
                # One cost curve for all, or its noise would pass for a part's effect.
                engines[case]._scheduler.budget.set_curve(engines[cases[0]]._scheduler.budget.curve)

    print_header(machine(), ["Drafter", "Without", "Tokens/step", "Tokens/s", "Prefill, s"])
    for case, runs in stats.items():
        lengths = [length for run in runs for length in run.accepted_lengths]
        speed = sum(lengths) / sum(run.decode_seconds for run in runs)
        print_row(*case, np.mean(lengths), speed, sum(run.prefill_seconds for run in runs))


if __name__ == "__main__":
    main()
