"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import replace

from specjax.models import family
from specjax.models.config import ModelConfig
from specjax.models.fields import Fields
from specjax.models.rope import Rope

DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
}


def read(fields: Fields, _: family.Names) -> ModelConfig:
    count, interval = family.count_layers(fields), fields.size("no_rope_layer_interval", 4)
    # Despite its name, the list has 1 for the layers that do rotate.
    default = [min((index + 1) % interval, 1) for index in range(count)]
    rotates = fields.sizes("no_rope_layers", count, default, least=0, most=1)
    windows = []
    if fields.flag("use_sliding_window"):
        windows = family.read_windows(fields, lambda index: not rotates[index], default=None)
    attention = family.read_attention(fields)
    still = replace(attention, rope=Rope((0.0,) * (attention.head_dim // 2)))
    layers = [
        layer if has_rope else replace(layer, mixer=still)
        for layer, has_rope in zip(family.dense_layers(fields, attention, windows), rotates)
    ]
    return family.read_decoder(fields, layers, mlp_bias=fields.flag("mlp_bias"))


FAMILY = family.Family(("smollm3",), read, DEFAULTS, ("sliding_window",))
