"""Mistral: Llama without biases, and with a window in every layer unless the config lists them."""

from specjax.models import family
from specjax.models.config import ModelConfig
from specjax.models.fields import Fields


def read(fields: Fields, _: family.Names) -> ModelConfig:
    attention = family.read_attention(fields, bias=False)
    windows = family.read_windows(fields, lambda index: True)
    return family.read_decoder(fields, family.dense_layers(fields, attention, windows))


FAMILY = family.Family(
    ("mistral", "ministral"), read, {"max_position_embeddings": 131072}, ("sliding_window",)
)
