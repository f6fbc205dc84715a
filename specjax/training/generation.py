"""The sampling settings of a data file's answers."""

import dataclasses
from typing import Any

from specjax.models import Decoder
from specjax.sampling import SamplingParams
from specjax.training.config import DataFile, TrainConfig


def answer_settings(
    config: TrainConfig, file: DataFile, target: Decoder, *, seed_samples: bool = False
) -> SamplingParams:
    """They state their temperature, and have a seed exactly if they sample."""
    defaults = dict(target.info.generation_config)
    try:
        params = SamplingParams(**config.generation)
        if params.n > 1:
            raise ValueError(f"n is {params.n}; give a data file `answers: {params.n}` instead")
        if file.answers > 1 or (seed_samples and params.seed is not None):
            defaults["do_sample"] = True
        unseeded = dataclasses.replace(params, seed=None)
        temperature = unseeded.resolve(defaults, target.config.vocab_size).temperature
    except ValueError as error:
        raise ValueError(f"generation: {error}") from None
    if not temperature and file.answers > 1:
        raise ValueError(
            f"{file.path} asks for {file.answers} answers, which would all be the same; "
            "raise generation.temperature above 0"
        )
    seed = config.seed if params.seed is None else params.seed
    return dataclasses.replace(params, temperature=temperature, seed=seed if temperature else None)


def stated_settings(config: TrainConfig, **changes: Any) -> dict[str, Any]:
    """Those of `generation` that are not at their defaults, as checked values."""
    params, defaults = SamplingParams(**config.generation | changes), SamplingParams()
    values = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    if params.logit_bias is not None:
        values["logit_bias"] = dict(params.logit_bias)
    return {name: value for name, value in values.items() if value != getattr(defaults, name)}
