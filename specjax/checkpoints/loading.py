"""From a checkpoint to a decoder on its devices."""

import os
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from specjax import models
from specjax.checkpoints.adapters import Adapter, check_adapter
from specjax.checkpoints.files import Checkpoint
from specjax.checkpoints.generation import end_tokens, read_generation
from specjax.checkpoints.keywords import checks_keywords
from specjax.checkpoints.layouts import SeparateTensors
from specjax.checkpoints.mtp import appended_modules, has_mtp
from specjax.checkpoints.tokenizer import Tokenizer
from specjax.hardware import predates_ampere
from specjax.linear.weights import check_quantize
from specjax.models import Decoder, ModelConfig, ModelInfo, Placement
from specjax.models.decoder import EMBEDDING, HEAD
from specjax.models.families import check_target
from specjax.models.fields import text_config
from specjax.models.sharding import auto_mesh, local_devices
from specjax.models.specs import weight_specs
from specjax.models.weights import Module, Progress, fill_weights
from specjax.report import LOG

DTYPES = ("bfloat16", "float16", "float32")


@checks_keywords
def load_model(
    model: str | os.PathLike[str] | Checkpoint,
    *,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    mesh: Mesh | None = None,
    generation_config: Mapping[str, Any] | None = None,
    trainable: bool = False,
    random_weights: bool = False,
    progress: Progress | None = None,
) -> Decoder:
    """Loads a target model as a Flax NNX module.

    Args:
        model: A hub name or a folder, of a model or of a PEFT LoRA adapter, which is merged in.
            With `random_weights`, also the path of a config file.
        revision: A branch, tag or commit on the hub, as in `name@revision`.
        dtype: The type of weights and activations, or its name; by default the checkpoint's own,
            with float16 for bfloat16 on a GPU that lacks it.
        quantize: `"int8"` rounds each matrix while loading, with one scale per output channel.
        mesh: Heads, MLP columns and experts go over its axis named `model`, `tp` or `tensor`.
        generation_config: Changes to `generation_config.json`. None turns a key off.
        trainable: Keeps every weight a plain float32 array, for gradients and optax.
        random_weights: Builds the model from its config alone, for benchmarks.
        progress: Called with the bytes loaded so far and their total.
    """
    check_options(dtype, quantize, trainable)
    checkpoint = open_checkpoint(model, revision)
    checkpoint.check_complete()
    check_adapter(checkpoint)
    generation = read_generation(checkpoint, generation_config)
    dtype = "float32" if trainable else dtype
    config = _read_config(checkpoint)
    if not random_weights:
        checkpoint.refuse_quantized()
    stored = _stored_dtype(checkpoint.config)
    if dtype is None and stored is None and not random_weights:
        stored = getattr(SeparateTensors(checkpoint.tensors, config).get(EMBEDDING), "dtype", None)
    placement = _placement(dtype, stored or "float32", quantize, mesh, checkpoint.name)
    placement = replace(placement, trainable=trainable)
    _mention_idle_devices(placement)
    # Before any weights are downloaded.
    check_fit(Decoder(config, placement), placement, checkpoint.name)
    if random_weights:
        blueprint = Decoder(config, placement, _read_info(checkpoint, generation, config, True))
        return models.random_weights(blueprint, placement, progress)

    adapter = None if checkpoint.adapter_config is None else Adapter(checkpoint)
    tensors, config = _read_tensors(checkpoint, config, adapter)
    return load_weights(
        Decoder(config, placement, _read_info(checkpoint, generation, config)),
        tensors,
        placement,
        source=checkpoint.name,
        ignore={HEAD, *appended_modules(checkpoint.config, tensors)},
        progress=progress,
        adjust=adapter.merge if adapter else None,
    )


def abstract_model(
    model: str | os.PathLike[str] | Mapping[str, Any],
    *,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    mesh: Mesh | None = None,
) -> Decoder:
    """A decoder of shapes and shardings, from a config, to compile for devices that are absent."""
    config = model if isinstance(model, Mapping) else Checkpoint(model).config
    placement = _placement(dtype, _stored_dtype(config) or "bfloat16", quantize, mesh, "the config")
    return models.abstract_weights(Decoder(ModelConfig.from_dict(config), placement), placement)


def load_weights(
    blueprint: Module,
    tensors: Mapping[str, Any],
    placement: Placement,
    *,
    source: str,
    ignore: Collection[str] = (),
    progress: Progress | None = None,
    adjust: Callable[[str, Any], Any] | None = None,
) -> Module:
    """Fills a blueprint from named tensors, once all of them are known to fit it.

    `source` names the checkpoint in errors, and `ignore` the tensors that may be left over.
    `adjust(name, tensor)` changes a tensor's values as it is read.
    """
    shapes = models.tensor_shapes(blueprint)
    if missing := [name for name in shapes if name not in tensors]:
        raise ValueError(f"{source} lacks {_some(missing)}, which its config implies")
    check_tensors(shapes, tensors, source, ignore)
    read = adjust or (lambda _, tensor: tensor)
    return fill_weights(blueprint, lambda _, n, __: read(n, tensors[n]), placement, progress)


def check_tensors(
    shapes: Mapping[str, tuple[int, ...]],
    tensors: Mapping[str, Any],
    source: str,
    ignore: Collection[str] = (),
) -> None:
    """Refuses a tensor that is unknown, misshapen or not of a floating-point type."""
    if extra := [name for name in tensors if name not in shapes and name not in ignore]:
        raise ValueError(f"{source} has {_some(extra)}, for which the config has no place")
    for name in (name for name in shapes if name in tensors):
        tensor = tensors[name]
        if tensor.shape != shapes[name]:
            raise ValueError(
                f"{name} in {source} has the shape {tensor.shape}; the config implies"
                f" {shapes[name]}"
            )
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise ValueError(f"{name} in {source} has the type {tensor.dtype}; it must be a float")


def check_fit(blueprint: Any, placement: Placement, name: str) -> None:
    """Refuses weights that their devices cannot hold."""
    devices = local_devices(placement.mesh)
    needed = sum(map(placement.device_bytes, weight_specs(blueprint)))
    if devices[0].platform == "cpu":
        needed *= len(devices)
    free = min(map(models.free_bytes, devices))
    if needed <= free:
        return
    remedies = ["dtype='bfloat16'"] if jnp.dtype(placement.dtype).itemsize > 2 else []
    remedies += [] if placement.quantize else ["quantize='int8'"]
    remedies += ["a mesh with more devices on its 'model' axis", "a smaller model"]
    raise ValueError(
        f"{name} needs {needed:,} bytes ({needed / 1e9:.1f} GB) for its weights on"
        f" {devices[0].device_kind}, where {free / 1e9:.1f} GB are free; try {', '.join(remedies)}"
    )


def open_checkpoint(model: str | os.PathLike[str] | Checkpoint, revision: str | None) -> Checkpoint:
    if not isinstance(model, Checkpoint):
        return Checkpoint(model, revision)
    return model if revision is None else Checkpoint(model.name, revision)


def check_options(dtype: Any, quantize: str | None, trainable: bool = False) -> None:
    check_quantize(quantize)
    narrow = dtype is not None and parse_dtype(dtype) != jnp.float32
    if trainable and (narrow or quantize):
        raise ValueError("trainable=True gives float32 weights; leave out dtype and quantize")


def parse_dtype(dtype: Any, name: str = "dtype") -> np.dtype:
    try:
        if (parsed := jnp.dtype(dtype)).name in DTYPES:
            return parsed
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} is {dtype!r}; use one of {', '.join(DTYPES)}")


def _stored_dtype(config: Mapping[str, Any]) -> Any:
    stated = text_config(config)
    return stated.get("dtype") or stated.get("torch_dtype")


def _placement(
    dtype: Any, stored: Any, quantize: str | None, mesh: Mesh | None, name: str
) -> Placement:
    check_quantize(quantize)
    mesh = auto_mesh(mesh)
    chosen = parse_dtype(stored, f"the dtype of {name}") if dtype is None else parse_dtype(dtype)
    if dtype is None and chosen == jnp.bfloat16 and predates_ampere(mesh):
        chosen = np.dtype("float16")
    return Placement(chosen, quantize, mesh)


def _mention_idle_devices(placement: Placement) -> None:
    count = jax.local_device_count()
    if count > 1 and placement.mesh is None and jax.config.jax_default_device is None:
        LOG.warning(
            f"Using one of {count} devices. To use them all, pass mesh=jax.make_mesh(({count},), "
            f"('model',)) or --mesh model={count}; to choose one, set jax.default_device."
        )


def _read_config(checkpoint: Checkpoint, names: Collection[str] | None = None) -> ModelConfig:
    try:
        config = ModelConfig.from_dict(checkpoint.config, names)
        check_target(checkpoint.config, config)
        return config
    except ValueError as error:
        raise ValueError(f"{checkpoint.config_path}: {error}") from None


def _read_tensors(
    checkpoint: Checkpoint, config: ModelConfig, adapter: Adapter | None
) -> tuple[Mapping[str, Any], ModelConfig]:
    """The tensors by their usual names, and the config with what only they can settle."""

    def untied_if_different(config: ModelConfig) -> ModelConfig:
        tied = config.tie_word_embeddings and not _has_own_head(tensors)
        return replace(config, tie_word_embeddings=tied)

    tensors: Any = SeparateTensors(checkpoint.tensors, config)
    config = untied_if_different(_read_config(checkpoint, tensors))
    if config.tie_word_embeddings and HEAD in tensors and EMBEDDING not in tensors:
        tensors = ChainMap({EMBEDDING: tensors[HEAD]}, tensors)
    if adapter is not None:
        tensors, config = adapter.apply(tensors, config)
        config = untied_if_different(config)
    return tensors, config


def _read_info(
    checkpoint: Checkpoint, generation: dict[str, Any], config: ModelConfig, is_random: bool = False
) -> ModelInfo:
    tokenizer = Tokenizer.from_checkpoint(checkpoint)
    if tokenizer is None and generation.get("stop_strings"):
        raise ValueError(
            f"{checkpoint.name} has no tokenizer.json, which its stop_strings need; add it, or"
            " pass generation_config={'stop_strings': None}"
        )
    eos_ids = end_tokens(checkpoint, generation, tokenizer, config.vocab_size)
    base = checkpoint.base or checkpoint
    # An adapter may have added tokens, which the modules were not made for.
    fits = base is checkpoint or config.vocab_size == ModelConfig.from_dict(base.config).vocab_size
    return ModelInfo(
        checkpoint.name,
        checkpoint.folder,
        tokenizer,
        generation,
        eos_ids,
        checkpoint.config,
        mtp_checkpoint=base if fits and has_mtp(base, is_random) else None,
        is_random=is_random,
    )


def _has_own_head(tensors: Mapping[str, np.ndarray]) -> bool:
    """Some tied checkpoints store the head too. If it differs, transformers uses it."""
    if HEAD not in tensors or EMBEDDING not in tensors:
        return False
    head, embedding = tensors[HEAD], tensors[EMBEDDING]
    if head.shape != embedding.shape:
        return True
    return any(
        not np.array_equal(head[start : start + 1024], embedding[start : start + 1024])
        for start in range(0, len(head), 1024)
    )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more tensors" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more
