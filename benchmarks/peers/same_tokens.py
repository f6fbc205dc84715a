"""Whether greedy answers are transformers', and how near the tie is where one is not.

python -m benchmarks.peers.same_tokens spec_bench.jsonl --model HuggingFaceTB/SmolLM3-3B \
    --peer-python PYTHON --dtype float32
"""

import gc
import math
from pathlib import Path

import specjax
from benchmarks.peers.systems import Job, transformers_system
from benchmarks.workload import Workload, arguments, print_header, print_row


def first_gap(ours: specjax.Completion, theirs: list[int]) -> float | None:
    """Between the two logprobs where the answers part, or None if they never do."""
    for top, own, other in zip(ours.top_logprobs, ours.token_ids, theirs):
        if own != other:
            return top[own] - top.get(other, -math.inf)
    return None if ours.token_ids == theirs else math.inf


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--peer-python", type=Path, required=True)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--prompts", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=48)
    args = parser.parse_args()
    jobs = {}
    for thinks in (True, False):
        workload = Workload(args.model, args.files, enable_thinking=thinks)
        jobs[thinks] = Job(workload.mixed(args.prompts, longest=400), args.tokens)
    engine = specjax.load(args.model, dtype=args.dtype)
    settings = {"max_new_tokens": args.tokens, "temperature": 0, "logprobs": 5}
    ours = {thinks: engine.generate(job.prompts, **settings) for thinks, job in jobs.items()}
    del engine  # The two models may not fit in memory together.
    gc.collect()
    options, warm_up = {"model": args.model, "dtype": args.dtype}, Job([[1]], 2)
    print_header(f"{args.model} in {args.dtype}", ["Thinking", "Same answers", "Gaps in logprob"])
    with transformers_system(args.peer_python, options, warm_up) as run:
        for thinks, job in jobs.items():
            gaps = [first_gap(own, other.token_ids) for own, other in zip(ours[thinks], run(job))]
            parted = ", ".join(f"{gap:.3f}" for gap in gaps if gap is not None)
            print_row(thinks, f"{gaps.count(None)}/{len(gaps)}", parted)


if __name__ == "__main__":
    main()
