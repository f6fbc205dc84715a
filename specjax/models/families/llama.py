"""Llama, and the many models that are published under its `model_type`."""

from specjax.models.config import ModelConfig
from specjax.models.family import Family, Names, dense_layers, read_attention, read_decoder
from specjax.models.fields import Fields


def read(fields: Fields, _: Names) -> ModelConfig:
    layers = dense_layers(fields, read_attention(fields))
    return read_decoder(fields, layers, mlp_bias=fields.flag("mlp_bias"))


FAMILY = Family(("llama",), read)
