"""Gemma 4's models without separate towers for media. Their text model only has other defaults."""

from dataclasses import replace

from specjax.models.families import gemma4

DEFAULTS = gemma4.DEFAULTS | {
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
    "hidden_size_per_layer_input": 0,
}

FAMILY = replace(
    gemma4.FAMILY, model_types=("gemma4_unified", "gemma4_unified_text"), defaults=DEFAULTS
)
