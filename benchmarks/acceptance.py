"""A drafter's tokens per step with one greedy chain, on the first turn of every prompt.

    python -m benchmarks.acceptance spec_bench.jsonl --model TARGET --draft-model DRAFTER

It times nothing, so the prompts run in batches, far sooner than in `specjax bench`.
"""

from statistics import fmean

import specjax
from benchmarks.workload import Workload, arguments, print_header, print_row


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()
    chain = specjax.load_drafter(args.draft_model, depth=args.depth, top_k=1)
    engine = specjax.load(args.model, chain, draft_tokens=args.depth, batch_size=16)
    tasks, prompts = zip(*Workload(args.model, args.files).everything())
    answers = engine.generate(list(prompts), max_new_tokens=args.tokens, temperature=0)
    print_header(f"{args.draft_model}, chains of {args.depth}", ["Task", "Steps", "Tokens/step"])
    for task in [*dict.fromkeys(tasks), "overall"]:
        chosen = [answer for answer, own in zip(answers, tasks) if task in (own, "overall")]
        lengths = [length for answer in chosen for length in answer.stats.accepted_lengths]
        print_row(task, len(lengths), fmean(lengths))


if __name__ == "__main__":
    main()
