"""One description for every kind of learned drafter, and its defaults for a target."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from specjax.attention.ragged import MAX_TREE_SLOTS
from specjax.models import ModelConfig
from specjax.models.family import SLIDING, layer_types
from specjax.models.fields import Fields

BLOCK_KINDS = ("dflash", "dspark", "dflash2")
KINDS = ("eagle3", "multi_layer_eagle", *BLOCK_KINDS)
MTP = "mtp"
"""The kind of Qwen3.5's own module, which comes only with its model."""
MARKOV_HEADS = ("vanilla", "gated", "rnn")

_BLOCK = {"block_size": 8, "sample_from_anchor": False, "sliding_window_non_causal": False}
# Each kind's own settings, under speculators' names and with its trainer's defaults.
SETTINGS: dict[str, dict[str, Any]] = {
    "eagle3": {
        "norm_before_residual": True,
        "norm_before_fc": True,
        "fc_norm": False,
        "norm_output": True,
    },
    "multi_layer_eagle": {"norm_output": True},
    "dflash": _BLOCK | {"block_size": 16},
    "dspark": _BLOCK
    | {
        "sample_from_anchor": True,
        "markov_rank": 256,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
    "dflash2": _BLOCK
    | {
        "sliding_window_non_causal": True,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
}
_SHAPE_OPTIONS = ("num_layers", "intermediate_size", "num_heads", "num_kv_heads", "sliding_window")
OPTIONS = {
    kind: (
        *_SHAPE_OPTIONS,
        *(() if kind == "multi_layer_eagle" else ("taps",)),
        "draft_vocab_size",
        "mask_token_id" if kind in BLOCK_KINDS else "depth",
        *SETTINGS[kind],
    )
    for kind in KINDS
}
_DEFAULT_LAYERS = {"eagle3": 1, "multi_layer_eagle": 3} | dict.fromkeys(BLOCK_KINDS, 5)
_DEFAULT_WINDOW = 2048


@dataclass(frozen=True)
class DrafterConfig:
    """The shape and wiring of a learned drafter. Frozen and hashable, so that it can be static.

    Attributes:
        decoder_fields: The drafter's own layers as a Hugging Face config. Multi-layer EAGLE has
            one layer per module.
        taps: The target's layers whose input it reads, each `tap_size` wide. They get sorted.
        tap_order: The order in which its weights read the taps, if they were given unsorted.
            An export moves the weights into the sorted order.
        depth: The length of chain that an EAGLE drafter was trained for.
        normed_last_tap: The tap after the target's last layer is taken after its final norm.
        own_embedding: It has its own table and does not borrow the target's; `own_head` likewise.
        own_mask_embedding: A vector of its own takes the place of the mask token's embedding.
        norm_output: An EAGLE step feeds back its normed output.
        token_in_every_layer: Each EAGLE-3 layer reads the token's embedding, not only the first.
        sample_from_anchor: A block's first slot predicts a draft too.
        causal_blocks: In layers without a window, a slot does not see later slots.
        window_follows_slot: A window ends at the slot (z-lab), not at the anchor (speculators).
    """

    kind: str
    decoder_fields: Mapping[str, Any] = field(compare=False, repr=False)
    decoder: ModelConfig = field(init=False)
    taps: tuple[int, ...]
    tap_size: int
    draft_vocab_size: int
    depth: int = 3
    normed_last_tap: bool = False
    own_embedding: bool = False
    own_head: bool = False

    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_head: bool = True
    token_in_every_layer: bool = False

    block_size: int = 0
    mask_token_id: int = 0
    sample_from_anchor: bool = False
    sliding_window_non_causal: bool = False
    causal_blocks: bool = False
    window_follows_slot: bool = False
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float = 0.0

    markov_rank: int = 0
    markov_head_type: str = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False

    conv_kernel_size: int = 0
    conv_group_size: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0

    tap_order: tuple[int, ...] = ()
    own_mask_embedding: bool = False

    def __post_init__(self) -> None:
        if self.kind != MTP:
            _check_kind(self.kind)
        _check_types(self)
        if (ascending := tuple(sorted(self.taps))) != self.taps:
            object.__setattr__(self, "tap_order", self.taps)
            object.__setattr__(self, "taps", ascending)
        elif tuple(sorted(self.tap_order)) != ascending:  # `replace` gave it other taps.
            object.__setattr__(self, "tap_order", ())
        object.__setattr__(self, "decoder", _read_decoder(self.decoder_fields))
        _check_values(self)

    @property
    def first_draft_slot(self) -> int:
        """The slot of a block that predicts the first draft."""
        return 0 if self.sample_from_anchor else 1

    @property
    def chain_length(self) -> int:
        """How many drafts it proposes upstream."""
        return self.block_size - self.first_draft_slot if self.kind in BLOCK_KINDS else self.depth

    @property
    def has_reduced_vocabulary(self) -> bool:
        return self.draft_vocab_size < self.decoder.vocab_size

    @classmethod
    def for_target(cls, target: ModelConfig, kind: str, **options: Any) -> "DrafterConfig":
        """A new drafter as wide as `target`. `OPTIONS[kind]` lists what `options` may hold."""
        check_options(kind, options)
        shape = {name: options.pop(name) for name in _SHAPE_OPTIONS if name in options}
        decoder_fields = _layers_like(target, kind, **shape)
        settings: dict[str, Any] = SETTINGS[kind] | {"draft_vocab_size": target.vocab_size}
        settings["taps"] = default_taps(target.num_layers)
        if kind == "multi_layer_eagle":
            modules = Fields(decoder_fields).size("num_hidden_layers")
            settings |= {"taps": (target.num_layers,), "depth": modules if modules > 1 else 3}
        elif kind in BLOCK_KINDS:
            settings["mask_token_id"] = target.vocab_size - 1
        elif options.get("fc_norm"):
            settings["norm_before_fc"] = False
        settings |= {name: value for name, value in options.items() if value is not None}
        if isinstance(settings["taps"], list):
            settings["taps"] = tuple(settings["taps"])
        config = cls(kind, decoder_fields, tap_size=target.hidden_size, **settings)
        config = replace(config, own_head=config.has_reduced_vocabulary)
        config.check_fit(target)
        return config

    def check_fit(self, target: ModelConfig) -> None:
        """Refuses a target of another width or vocabulary, or without the tapped layers."""
        borrows = not (self.own_embedding and self.own_head)
        for width in (self.tap_size, self.decoder.hidden_size)[: 1 + borrows]:
            require_equal("hidden size", width, target.hidden_size)
        require_equal("vocabulary size", self.decoder.vocab_size, target.vocab_size)
        if max(self.taps) > target.num_layers:
            raise ValueError(
                f"the drafter taps layers {self.taps}, but the target has {target.num_layers}"
                f" layers, so taps run from 0 to {target.num_layers}"
            )


def check_options(kind: str, options: Mapping[str, Any]) -> None:
    _check_kind(kind)
    for name in options.keys() - OPTIONS[kind]:
        nearest = difflib.get_close_matches(name, OPTIONS[kind], n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(OPTIONS[kind])}"
        raise ValueError(f"a drafter of the kind {kind} has no option {name}; {hint}")


def require_equal(what: str, drafter: int, target: int) -> None:
    if drafter != target:
        raise ValueError(
            f"the drafter is for a target whose {what} is {drafter}, but this target's is {target};"
            " use a drafter that was trained for it"
        )


def default_taps(layers: int) -> tuple[int, ...]:
    """EAGLE-3's low, middle and high layer, or the last three of a target too shallow for that."""
    return (2, layers // 2, layers - 3) if layers > 6 else tuple(range(layers + 1))[-3:]


def _layers_like(target: ModelConfig, kind: str, **shape: Any) -> dict[str, Any]:
    window = shape.get("sliding_window", None if kind == "multi_layer_eagle" else _DEFAULT_WINDOW)
    given = Fields(shape)
    count = given.size("num_layers", _DEFAULT_LAYERS[kind], most=MAX_TREE_SLOTS)
    # The target's base without its scaling, which every reader of the export understands.
    attention = target.attention
    first, second, *_ = frequencies = attention.rope.frequencies
    theta = float(f"{(first / second) ** len(frequencies):.7g}") if second else 1e4
    return {
        "model_type": "llama" if kind == "eagle3" else "qwen3",
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": given.size("intermediate_size", target.intermediate_size),
        "num_hidden_layers": count,
        "num_attention_heads": given.size("num_heads", attention.num_heads),
        "num_key_value_heads": given.size("num_kv_heads", attention.num_kv_heads),
        "head_dim": attention.head_dim,
        "max_position_embeddings": target.max_length,
        "rms_norm_eps": target.rms_norm_eps,
        "rope_theta": theta,
        "layer_types": ["full_attention" if window is None else "sliding_attention"] * count,
        "sliding_window": window,
    }


def _read_decoder(decoder_fields: Mapping[str, Any]) -> ModelConfig:
    """Unlike a target, a drafter of any family takes its windows from `layer_types` alone."""
    as_target = {"use_sliding_window": False, "use_cla": False, "tie_word_embeddings": False}
    decoder = ModelConfig.from_dict({**decoder_fields, **as_target})
    given = Fields(decoder_fields)
    kinds = layer_types(given, SLIDING, lambda index: False)
    layers = tuple(
        replace(layer, window=given.size("sliding_window") if kind == SLIDING else None)
        for layer, kind in zip(decoder.layers, kinds)
    )
    return replace(decoder, layers=layers)


def _check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise ValueError(f"the drafter's kind is {kind!r}; use one of {', '.join(KINDS)}")


def _check_types(config: DrafterConfig) -> None:
    for setting in fields(config):
        if setting.type in (bool, int, float):
            value = getattr(config, setting.name)
            allowed = (int, float) if setting.type is float else (setting.type,)
            if type(value) not in allowed or value < 0:
                wanted = {bool: "true or false", int: "an integer from 0", float: "a number from 0"}
                raise ValueError(f"{setting.name} is {value!r}; it must be {wanted[setting.type]}")
    taps = config.taps
    valid = isinstance(taps, tuple) and all(type(tap) is int and tap >= 0 for tap in taps)
    if not valid or not taps or len(set(taps)) < len(taps):
        raise ValueError(f"the taps are {taps!r}; they must be distinct layer numbers from 0")


def _check_values(config: DrafterConfig) -> None:
    values, vocab = Fields(vars(config)), config.decoder.vocab_size
    values.size("draft_vocab_size", most=vocab)
    values.size("depth", most=MAX_TREE_SLOTS)
    if config.norm_before_fc and config.fc_norm:
        raise ValueError("norm_before_fc and fc_norm are both on; choose one")
    if config.markov_head_type not in MARKOV_HEADS:
        raise ValueError(
            f"markov_head_type is {config.markov_head_type!r}; use one of {', '.join(MARKOV_HEADS)}"
        )
    if config.kind in BLOCK_KINDS:
        values.size("block_size", least=1 + config.first_draft_slot, most=MAX_TREE_SLOTS)
        values.size("mask_token_id", least=0, most=vocab - 1)
    if config.kind == "dflash2":
        values.size("conv_kernel_size")
        values.size("selector_rank")
        values.size("selector_top_k", most=vocab)
        if config.decoder.hidden_size % values.size("conv_group_size"):
            raise ValueError(
                f"conv_group_size is {config.conv_group_size}; it must divide the hidden size,"
                f" {config.decoder.hidden_size}"
            )
        if config.has_reduced_vocabulary:
            raise ValueError(
                f"draft_vocab_size is {config.draft_vocab_size}; dflash2 needs all {vocab} tokens"
            )
