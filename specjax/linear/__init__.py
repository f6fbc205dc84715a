"""The matrix product, on weights in the form that suits their device."""

from specjax.linear.dense import Norm, rms_norm
from specjax.linear.int8 import Int8Weight
from specjax.linear.packed import PackedWeight
from specjax.linear.products import gated_matmul, grouped_matmul, matmul, routed_mlp
from specjax.linear.weights import Weight, prepare_weight, take_rows, to_dense

__all__ = [
    "Int8Weight",
    "Norm",
    "PackedWeight",
    "Weight",
    "gated_matmul",
    "grouped_matmul",
    "matmul",
    "prepare_weight",
    "rms_norm",
    "routed_mlp",
    "take_rows",
    "to_dense",
]
