"""The network that training starts from."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Int

from specjax.attention.sharding import constrain
from specjax.drafters.learned import (
    BLOCK_KINDS,
    DrafterConfig,
    DraftNetwork,
    create_network,
    load_network,
)
from specjax.models import Decoder, WeightSpec
from specjax.models.weights import map_specs
from specjax.training.config import TrainConfig
from specjax.training.packing import Corpus


def plan_network(config: TrainConfig, target: Decoder) -> Callable[[Corpus], DraftNetwork]:
    """Checks the drafter's settings now, and builds it once the data gives its vocabulary."""
    settings = config.drafter
    if settings.start_from:
        network = load_network(settings.start_from, target, trainable=True)
        if settings.kind not in (None, network.config.kind):
            raise ValueError(
                f"drafter.kind is {settings.kind}, but {settings.start_from} is "
                f"{network.config.kind}; leave the key out"
            )
        _check_trained_whole(config, network.config)
        return lambda corpus: network
    assert settings.kind is not None
    options = settings.options
    tokenizer = target.info.tokenizer
    mask_token = tokenizer and tokenizer.special_token_id("mask_token")
    if settings.kind in BLOCK_KINDS and mask_token is not None:
        options.setdefault("mask_token_id", mask_token)
    drafter = DrafterConfig.for_target(target.config, settings.kind, **options)
    _check_trained_whole(config, drafter)

    def create(corpus: Corpus) -> DraftNetwork:
        size, full_size = drafter.draft_vocab_size, target.config.vocab_size
        ids = frequent_tokens(corpus, size, full_size) if size < full_size else None
        return new_network(drafter, target, config.seed, ids)

    return create


def _check_trained_whole(config: TrainConfig, drafter: DrafterConfig) -> None:
    steps, modules = config.loss.ttt_steps, min(drafter.depth, drafter.decoder.num_layers)
    if drafter.kind == "multi_layer_eagle" and steps and steps < modules:
        raise ValueError(
            f"loss.ttt_steps is {steps}, which leaves some of the {modules} modules untrained; "
            f"use at least {modules}"
        )


@functools.partial(jax.jit, static_argnums=0)
def new_network(
    drafter: DrafterConfig, target: Decoder, seed: int, token_ids: Int[np.ndarray, " Vd"] | None
) -> DraftNetwork:
    """Fresh weights, the same on any mesh, and spread over it as the target's are."""
    network = create_network(drafter, target, jax.random.key(seed), draft_token_ids=token_ids)

    def place(spec: WeightSpec, weight: jax.Array) -> jax.Array:
        return constrain(weight, target.mesh, spec.partition(target.mesh))

    return map_specs(place, network.blueprint(), network)


def frequent_tokens(corpus: Corpus, count: int, vocab_size: int) -> Int[np.ndarray, " count"]:
    """The most frequent supervised tokens, by the files' weights. Ties go to the lower id."""
    frequencies = sum(
        source.weight * source.store.supervised_counts(vocab_size) for source in corpus.sources
    )
    return np.sort(np.argsort(-frequencies, kind="stable")[:count]).astype(np.int32)
