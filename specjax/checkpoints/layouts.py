"""The other ways in which checkpoints lay out a decoder's weights, as views of the usual one."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from specjax.checkpoints.tensors import TensorFiles
from specjax.models import ModelConfig, WeightSpec
from specjax.models.families import families
from specjax.models.family import View, Views, take

_UNUSED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_FUSED = re.compile(r"(.*)\.(gate_and_up_proj|qkv_proj)\.(weight|bias)")
_NESTED = re.compile(r"^(?:(model\.)language_model\.|language_model\.)")


class SeparateTensors(Mapping[str, Any]):
    """Shows a language model's tensors as one for each projection and expert, and no others."""

    def __init__(self, stored: Mapping[str, Any], config: ModelConfig) -> None:
        self._stored, self._views, self._stacked = stored, dict[str, tuple[str, View]](), {}
        for source in stored:
            name, shape = text_name(source), _shape_of(stored, source)
            if (views := family_views(name, shape, config)) is None:
                views, self._stacked[name] = _usual_views(name, shape, config), source
            for name, view in views.items():
                if name in self._views:
                    raise ValueError(f"{name} is given twice: in {self._views[name][0]}, {source}")
                self._views[name] = source, view

    def stacked(self, experts: WeightSpec) -> Any:
        """These experts' weights, if one stored tensor holds them just as the model does."""
        prefix = experts.parts[0][0].partition(".{}.")[0]
        name = f"{prefix}.{'gate_up_proj' if len(experts.parts) == 2 else 'down_proj'}"
        tensor = self._stored[self._stacked[name]] if name in self._stacked else None
        return tensor if tensor is not None and tensor.shape == experts.shape else None

    def __getitem__(self, name: str) -> Any:
        source, view = self._views[name]
        return view(self._stored[source])

    def __contains__(self, name: object) -> bool:
        return name in self._views

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)


def text_name(name: str) -> str:
    """The name that a multimodal checkpoint's tensor would have in one of text alone."""
    return _NESTED.sub(r"\1", name)


def family_views(name: str, shape: tuple[int, ...], config: ModelConfig) -> Views | None:
    return families()[config.model_type].views(name, shape, config)


def _shape_of(stored: Mapping[str, Any], name: str) -> tuple[int, ...]:
    """A tensor that will be skipped may have a type that cannot be read."""
    return stored.shape(name) if isinstance(stored, TensorFiles) else stored[name].shape


def _usual_views(name: str, shape: tuple[int, ...], config: ModelConfig) -> Views:
    if _UNUSED.search(name):
        return {}
    if match := _FUSED.fullmatch(name):
        prefix, fused, suffix = match.groups()
        parts = _qkv_views(name, shape, config) if fused == "qkv_proj" else _mlp_views(name, shape)
        return {f"{prefix}.{projection}.{suffix}": view for projection, view in parts.items()}
    if not (match := _STACKED.fullmatch(name)):
        return {name: lambda tensor: tensor}
    if len(shape) != 3:
        raise ValueError(f"{name} has the shape {shape}; stacked experts have three axes")
    (prefix, kind), half = match.groups(), shape[1] // 2
    rows = {"gate_proj": slice(half), "up_proj": slice(half, None)}
    return {
        f"{prefix}.{expert}.{projection}.weight": take((expert, part))
        for expert in range(shape[0])
        for projection, part in (rows if kind == "gate_up_proj" else {kind: slice(None)}).items()
    }


def _mlp_views(name: str, shape: tuple[int, ...]) -> Views:
    if not shape or shape[0] % 2:
        raise ValueError(f"{name} has the shape {shape}; it needs an even number of rows")
    # Despite its name, `gate_and_up_proj` has the up rows first.
    half = shape[0] // 2
    return {"up_proj": take(slice(half)), "gate_proj": take(slice(half, None))}


def _qkv_views(name: str, shape: tuple[int, ...], config: ModelConfig) -> Views:
    """Each KV head's rows are its query heads, then K, then V."""
    attention = config.attention
    rows = (attention.num_heads + 2 * attention.num_kv_heads) * attention.head_dim
    if shape[:1] != (rows,):
        raise ValueError(f"{name} has the shape {shape}; the config implies {rows} rows")

    def of_heads(heads: slice, tensor: Any) -> Any:
        by_kv_head = tensor.reshape(attention.num_kv_heads, -1, attention.head_dim, *shape[1:])
        return by_kv_head[:, heads].reshape(-1, *shape[1:])

    heads = {"q_proj": slice(-2), "k_proj": slice(-2, -1), "v_proj": slice(-1, None)}
    return {projection: partial(of_heads, part) for projection, part in heads.items()}
