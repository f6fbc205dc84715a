"""The other ways in which checkpoints lay out a decoder's weights, as views of the usual one."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from specjax.models import ModelConfig, WeightSpec

View = Callable[[Any], Any]

_UNUSED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_FUSED = re.compile(r"(.*)\.(gate_and_up_proj|qkv_proj)\.(weight|bias)")


class SeparateTensors(Mapping[str, Any]):
    """Shows stacked and fused tensors as one tensor per projection and expert."""

    def __init__(self, stored: Mapping[str, Any], config: ModelConfig) -> None:
        self._stored = stored
        self._views: dict[str, tuple[str, View]] = {}
        for source in stored:
            for name, view in _views(source, stored, config).items():
                if name in self._views:
                    raise ValueError(f"{name} is given twice: in {self._views[name][0]}, {source}")
                self._views[name] = source, view

    def __getitem__(self, name: str) -> Any:
        source, view = self._views[name]
        return view(self._stored[source])

    def __contains__(self, name: object) -> bool:
        return name in self._views

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)


def stacked_name(experts: WeightSpec) -> str:
    """The name under which a checkpoint may hold these experts' weights as one tensor."""
    prefix = experts.parts[0][0].partition(".{}.")[0]
    return f"{prefix}.{'gate_up_proj' if len(experts.parts) == 2 else 'down_proj'}"


def _views(name: str, stored: Mapping[str, Any], config: ModelConfig) -> dict[str, View]:
    if _UNUSED.search(name):
        return {}
    if match := _STACKED.fullmatch(name):
        return _stacked_views(name, stored[name].shape, *match.groups())
    if match := _FUSED.fullmatch(name):
        prefix, fused, suffix = match.groups()
        shape = stored[name].shape
        views = _qkv_views(name, shape, config) if fused == "qkv_proj" else _mlp_views(name, shape)
        return {f"{prefix}.{projection}.{suffix}": view for projection, view in views.items()}
    return {name: lambda tensor: tensor}


def _take(index: Any, tensor: Any) -> Any:
    return tensor[index]


def _stacked_views(name: str, shape: tuple[int, ...], prefix: str, kind: str) -> dict[str, View]:
    if len(shape) != 3:
        raise ValueError(f"{name} has the shape {shape}; stacked experts have three axes")
    half = shape[1] // 2
    rows = {"gate_proj": slice(half), "up_proj": slice(half, None)}
    return {
        f"{prefix}.{expert}.{projection}.weight": partial(_take, (expert, part))
        for expert in range(shape[0])
        for projection, part in (rows if kind == "gate_up_proj" else {kind: slice(None)}).items()
    }


def _mlp_views(name: str, shape: tuple[int, ...]) -> dict[str, View]:
    if not shape or shape[0] % 2:
        raise ValueError(f"{name} has the shape {shape}; it needs an even number of rows")
    # Despite its name, `gate_and_up_proj` has the up rows first.
    half = shape[0] // 2
    return {"up_proj": partial(_take, slice(half)), "gate_proj": partial(_take, slice(half, None))}


def _qkv_views(name: str, shape: tuple[int, ...], config: ModelConfig) -> dict[str, View]:
    """Each KV head's rows are its query heads, then K, then V."""
    rows = (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
    if shape[:1] != (rows,):
        raise ValueError(f"{name} has the shape {shape}; the config implies {rows} rows")

    def take(heads: slice, tensor: Any) -> Any:
        by_kv_head = tensor.reshape(config.num_kv_heads, -1, config.head_dim, *shape[1:])
        return by_kv_head[:, heads].reshape(-1, *shape[1:])

    heads = {"q_proj": slice(-2), "k_proj": slice(-2, -1), "v_proj": slice(-1, None)}
    return {projection: partial(take, part) for projection, part in heads.items()}
