"""Pictures of decoding and training. Each function returns a matplotlib figure.

matplotlib comes with the `plot` extra. A notebook shows a returned figure, and `savefig` writes it.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from specjax.attention import BlockMask
from specjax.benchmark import BenchResult
from specjax.decoding import Completion, Engine
from specjax.prompts import is_conversation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The Okabe-Ito palette, which colour-blind readers can tell apart.
GREEN, ORANGE, BLUE = "#009e73", "#e69f00", "#0072b2"
PINK, SKY, GREY = "#cc79a7", "#56b4e9", "#999999"

_PAIRWISE_UP_TO = 256
_CURVES = {"loss": "Loss", "eal": "Tokens per step, greedy", "learning_rate": "Learning rate"}

Completions = Completion | Sequence[Completion]


def acceptance(completions: Completions | Mapping[str, Completions]) -> "Figure":
    """The share of steps that accept at least 1, 2, ... drafts. A dictionary compares drafters."""
    groups = completions if isinstance(completions, Mapping) else {"": completions}
    figure, axes = _figure(6, 3.4)
    lines, labels = [], []
    for name, group in groups.items():
        answers = [group] if isinstance(group, Completion) else list(group)
        if not answers:
            raise ValueError("completions is empty; pass at least one Completion.")
        lengths = [length for answer in answers for length in answer.stats.accepted_lengths]
        pooled = replace(answers[0].stats, accepted_lengths=lengths)
        shares = [share for share in pooled.acceptance_by_position if share] or [0.0]
        lines += axes.plot(range(1, len(shares) + 1), shares, marker="o")
        labels.append(f"{name}: {pooled.tokens_per_step:.2f} tokens per step".removeprefix(": "))
    axes.set(xlabel="Draft position", ylabel="Share of steps that accept it", ylim=(0, 1.03))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.legend(lines, map(_literal, labels), frameon=False)
    return figure


def draft_tree(engine: Engine, prompt: Any) -> "Figure":
    """The drafts of one greedy step after a prompt or conversation, with the accepted path.

    To see a step inside an answer, pass its `prompt_token_ids` and its first `token_ids`. Call
    `engine.reset()` first, or the drafter has already seen that answer.
    """
    if is_conversation(prompt) and engine.tokenizer is not None:
        prompt = engine.tokenizer.encode_chat(prompt)
    tree = engine.propose([prompt])
    size = int(tree.proposal_lens[0])
    tokens, parents = (x[0, :size].tolist() for x in (tree.proposal_token_ids, tree.parent_slots()))
    depth = max(tree.depths()[0, :size].tolist(), default=0)
    [answer] = engine.generate([prompt], temperature=0, max_new_tokens=depth + 1)

    # Node 0 is the root. The first token that no draft holds is added as the target's own.
    tokens, parents = [answer.prompt_token_ids[-1], *tokens], [-1, *parents]
    colours, node = {0: BLUE}, 0
    for token in answer.token_ids:
        if (node, token) not in (edges := list(zip(parents, tokens))):
            colours[len(tokens)] = ORANGE
            tokens, parents = [*tokens, token], [*parents, node]
            break
        node = edges.index((node, token))
        colours[node] = GREEN
    labels = [_token_label(engine, token) for token in tokens]
    return _draw_tree(labels, parents, colours)


def _token_label(engine: Engine, token: int) -> str:
    if engine.tokenizer is None:
        return str(token)
    text = repr(engine.tokenizer.decode([token], skip_special_tokens=False))[1:-1]
    return _literal(text.replace(" ", "·")[:14])


def _draw_tree(labels: list[str], parents: list[int], colours: dict[int, str]) -> "Figure":
    places: dict[int, tuple[int, int]] = {}

    def place(node: int, depth: int, line: int) -> int:
        """Puts a node level with its first child, and returns the first line left free."""
        places[node], free = (depth, line), line
        for child in (child for child, parent in enumerate(parents) if parent == node):
            free = place(child, depth + 1, free)
        return max(free, line + 1)

    height, width = place(0, 0, 0), max(depth for depth, _ in places.values()) + 1
    figure, axes = _figure(max(1.15 * width, 6.5), 0.3 * height + 0.7)
    for node, (x, y) in places.items():
        colour = colours.get(node, GREY)
        if node:
            top = places[parents[node]][1]
            style = {"color": colour, "linewidth": 2 if node in colours else 0.8}
            axes.plot(
                [x - 1, x - 0.5, x - 0.5, x], [top, top, y, y], zorder=node in colours, **style
            )
        fill, ink = (colour, "white") if node in colours else ("white", "black")
        box = {"boxstyle": "round,pad=0.3", "facecolor": fill, "edgecolor": colour}
        axes.text(x, y, labels[node], ha="center", va="center", size=9, color=ink, bbox=box)
    names = {BLUE: "last token", GREEN: "accepted", GREY: "rejected", ORANGE: "from the target"}
    for colour, name in names.items():
        axes.plot([], [], "s", color=colour, label=name)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.4, -0.6))
    axes.set_axis_off()
    return figure


def block_mask(mask: BlockMask, b: int = 0, h: int = 0) -> "Figure":
    """The empty, partial and full blocks of one row and head. A small mask fades masked pairs."""
    figure, axes = _figure(5, 5.2)
    _, _, queries, keys = mask.shape

    def draw(cells: jax.Array, size: int, **style: Any) -> Any:
        picked = np.broadcast_to(cells, (*mask.shape[:2], *cells.shape[2:]))[b, h]
        rows, columns = (np.minimum(np.arange(0, n + size, size), n) for n in (queries, keys))
        return axes.pcolormesh(columns, rows, picked, vmin=0, rasterized=True, **style)

    shades = {"skipped": "#f2f2f2", "partial": ORANGE, "full": GREEN}
    colormap = pyplot().matplotlib.colors.ListedColormap
    lines = {"edgecolors": "white", "linewidth": 1} if max(mask.blocks.shape[2:]) <= 64 else {}
    draw(mask.blocks, mask.block_size, cmap=colormap(list(shades.values())), vmax=2, **lines)
    if max(queries, keys) <= _PAIRWISE_UP_TO:
        draw(mask.to_dense(), 1, cmap=colormap(["#f2f2f2b0", "#00000000"]), vmax=1)
    for name, shade in shades.items():
        axes.plot([], [], "s", color=shade, markersize=10, markeredgewidth=0, label=name)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    title = f"{mask.sparsity():.0%} of the blocks of {mask.block_size} are skipped"
    axes.set(xlabel="Key", ylabel="Query", xlim=(0, keys), ylim=(queries, 0), title=title)
    return figure


def training_curves(output: str | os.PathLike[str]) -> "Figure":
    """Loss, accepted length and learning rate, from a training run's `output` folder or bucket."""
    # Training brings Orbax and optax, which the other pictures do without.
    from specjax.training.metrics_log import read_metrics

    splits = defaultdict(list)
    for record in read_metrics(output):
        splits[record["split"]].append(record)
    figure, panels = _figure(11, 3.2, ncols=len(_CURVES))
    for axes, (metric, title) in zip(panels, _CURVES.items()):
        for split, records in splits.items():
            if points := [(each["step"], each[metric]) for each in records if metric in each]:
                style = {"linewidth": 1} if split == "train" else {"marker": "o"}
                axes.plot(*zip(*points), label=split.replace("_", " "), **style)
        axes.set(xlabel="Step", title=title)
        axes.locator_params(axis="x", integer=True)
    panels[0].legend(frameon=False)
    return figure


def speedups(result: BenchResult) -> "Figure":
    """Each task's speed-up over plain decoding, from `bench`."""
    figure, axes = _figure(6.5, 0.5 * len(result) + 1.2)
    places = np.arange(len(result))
    series = {
        "decoding alone": [task.speedup for task in result.values()],
        "with prefill": [task.speedup_with_prefill for task in result.values()],
    }
    for shift, (name, values) in zip((-0.2, 0.2), series.items()):
        bars = axes.barh(places + shift, values, height=0.38, label=name)
        axes.bar_label(bars, fmt="%.2fx", padding=3, size=9, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(places, [_literal(task[:40]) for task in result])
    axes.set(xlabel="Speed-up over plain decoding")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def pyplot() -> Any:
    """`matplotlib.pyplot`, or an error that says how to get it."""
    try:
        import matplotlib.pyplot
    except ImportError:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from None
    return matplotlib.pyplot


def _figure(width: float, height: float, ncols: int = 1) -> tuple["Figure", Any]:
    plt = pyplot()
    style = {
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": plt.cycler(color=[GREEN, ORANGE, BLUE, PINK, SKY, GREY]),
    }
    with plt.rc_context(style):
        figure, axes = plt.subplots(ncols=ncols, figsize=(width, height), layout="constrained")
    # Otherwise a notebook would show it twice, and a loop would pile figures up.
    plt.close(figure)
    return figure, axes


def _literal(text: str) -> str:
    """Text that matplotlib does not read as a formula."""
    return text.replace("$", r"\$")
