"""Gemma 4's assistant: a few layers of queries alone, which attend to the target's own cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Int

from specjax import models
from specjax.attention import RaggedBatch
from specjax.checkpoints import Checkpoint, check_fit, load_weights
from specjax.drafters.growth import roots_of
from specjax.drafters.interface import (
    DraftContext,
    DrafterOptions,
    SpeculativeProposer,
    StateSizes,
    TargetPass,
)
from specjax.drafters.learned.config import require_equal
from specjax.drafters.learned.loading import fast_placement, replicated
from specjax.drafters.learned.network import Frozen, Hidden, only
from specjax.drafters.learned.proposer import ActiveRows, RootInputs, kept_states
from specjax.drafters.trees import Level, Prediction, TreeShape, draft_tree, pass_cost
from specjax.linear import take_rows
from specjax.models import Decoder, Linear, ModelConfig, RMSNorm
from specjax.models.blocks import LayerInputs
from specjax.models.decoder import EMBEDDING, HEAD, apply_head
from specjax.models.families import gemma4, with_defaults
from specjax.models.family import SLIDING
from specjax.structures import SpeculativeProposals

_ORDERING = "masked_embedding.token_ordering"


@dataclass(frozen=True)
class AssistantConfig:
    """Each layer's `kv_source` is a layer of the target."""

    decoder: ModelConfig
    target_size: int
    clusters: int
    """Of the vocabulary, of which only the `top_clusters` are scored. With 0 all tokens are."""
    top_clusters: int

    @classmethod
    def read(cls, config: Mapping[str, Any], target: ModelConfig) -> Self:
        if target.layers[0].module is not gemma4.Gemma4Layer:
            raise ValueError(f"it reads a Gemma 4's cache, and this is a {target.model_type}")
        model_type = config["model_type"].removesuffix("_assistant")
        _, given = with_defaults({**config, "model_type": model_type})
        given.values["hidden_size_per_layer_input"] = 0
        last = {bool(layer.window): i for i, layer in enumerate(target.layers) if layer.owns_kv}
        sources = [last.get(kind == SLIDING, 0) for kind in gemma4.layer_types(given)]
        decoder = gemma4.read_layers(given, list(sources))
        for layer, theirs in zip(decoder.layers, (target.layers[i] for i in sources)):
            for key in ("head_dim", "num_kv_heads"):
                require_equal(key, getattr(layer.mixer, key), getattr(theirs.mixer, key))
        require_equal("hidden size", given.size("backbone_hidden_size", 1536), target.hidden_size)
        require_equal("vocabulary size", decoder.vocab_size, target.vocab_size)
        if not given.flag("use_ordered_embeddings"):
            return cls(decoder, target.hidden_size, 0, 0)
        clusters = given.size("num_centroids", 2048)
        if decoder.vocab_size % clusters:
            raise ValueError(f"num_centroids is {clusters}; it must divide the vocabulary's size")
        top = given.size("centroid_intermediate_top_k", 32, most=clusters)
        return cls(decoder, target.hidden_size, clusters, top)


class AssistantNetwork(nnx.Module):
    def __init__(self, config: AssistantConfig, ordering: Int[Array, " vocab"] | None) -> None:
        self.config, decoder, width = config, config.decoder, config.decoder.hidden_size
        self.pre_projection = Linear({"pre_projection": width}, 2 * config.target_size)
        self.layers = nnx.List(
            gemma4.Gemma4Layer(f"model.layers.{i}", decoder, layer)
            for i, layer in enumerate(decoder.layers)
        )
        self.norm = RMSNorm("model.norm", decoder)
        self.post_projection = Linear({"post_projection": config.target_size}, width)
        form = "array" if config.clusters else "matrix"
        table = {"model.embed_tokens": decoder.vocab_size}
        self.head = Linear(table, width, axes=("vocab", "hidden"), form=form)
        centroids = {"masked_embedding.centroids": config.clusters}
        self.centroids = Linear(centroids, width) if config.clusters else None
        self.ordering = None if ordering is None else Frozen(ordering)

    def __call__(
        self, context: DraftContext, counts: Int[Array, " B"], token_ids: Array, hidden: Hidden
    ) -> Hidden:
        """The normed output for `counts` nodes of each row. All stand at the root's position."""
        target, size, roots = context.target, len(token_ids), context.history.lengths - 1
        batch = RaggedBatch.causal(counts, roots, context.page_table, size, size // len(counts))
        positions = jnp.where(batch.valid, roots[batch.rows], 0)
        batch = replace(
            batch, positions=positions, visible_until=positions, window_table=context.window_table
        )
        both = jnp.concatenate([target.first_stream(token_ids), hidden], axis=-1)
        x = self.pre_projection(only(batch.valid, both))
        for layer, config in zip(self.layers, self.config.decoder.layers):
            assert config.attention and config.kv_source is not None
            # As in transformers, it sees one cached token more than the target's window holds.
            window = target.config.layers[config.kv_source].window
            window = window and window + 2
            inputs = LayerInputs(config.attention.rope(positions))
            cache = context.target_cache[target.config.state_index(config.kv_source)]
            x, _ = layer.forward(x, inputs, batch.windowed(window), cache)
        return self.norm(x)

    def predict(self, target: Decoder, normed: Hidden, unpack: Callable[..., Any]) -> Prediction:
        """`unpack` lays flat tokens out by row and node."""
        feedback, head = unpack(self.post_projection(normed)), self.head.matrix(normed.dtype)
        if self.centroids is None or self.ordering is None:
            return Prediction(unpack(apply_head(head, normed, target.mesh)), legacy=feedback)
        scores = self.centroids(normed, out_dtype=jnp.float32)
        _, best = jax.lax.top_k(scores, self.config.top_clusters)
        ids = (
            self.ordering.get_value().reshape(self.config.clusters, -1)[best].reshape(len(best), -1)
        )
        logits = (take_rows(head, ids).astype(jnp.float32) * normed[:, None]).sum(-1)
        return Prediction(unpack(logits), unpack(ids), feedback)


class AssistantProposer(SpeculativeProposer):
    """It writes no cache, so a node needs nothing but its parent's feedback."""

    # So that a request on a cached prefix still reads the token before its root.
    lookahead = 2
    dtype: np.dtype

    def __init__(self, network: Any, shape: TreeShape) -> None:
        self.network, self.shape = network, shape  # A `Checkpoint` until it is bound.

    def bind(self, target: Decoder, options: DrafterOptions) -> Self:
        network = self.network
        if isinstance(network, Checkpoint):
            network = load_assistant(network, target, options)
        price = pass_cost([network.layers, network.centroids or network.head], target)
        shape = self.shape.bind(options, price)
        return self.replace(
            network=network,
            shape=shape,
            max_drafts=shape.max_drafts,
            cost=2 * price,
            taps=(target.config.num_layers,),
            dtype=target.dtype,
        )

    def init_state(self, sizes: StateSizes) -> RootInputs:
        return RootInputs.create(sizes.rows, self.network.config.target_size, dtype=self.dtype)

    def reset_rows(self, state: RootInputs, rows: Bool[Array, " seats"]) -> RootInputs:
        return state.reset(rows)

    def observe(self, state: RootInputs, context: DraftContext, seen: TargetPass) -> RootInputs:
        ends = seen.kept_batch.row_starts
        last = context.target.norm(kept_states(seen)[0, ends[1:] - 1])
        return state.update(context, jnp.diff(ends) > 0, last)

    def get_spec_proposals(
        self, state: RootInputs, context: DraftContext, budget: int
    ) -> tuple[SpeculativeProposals, RootInputs]:
        context = context.up_to(context.target.config.max_length, state.ready(context))
        rows, network = ActiveRows(context.max_drafts > 0), partial(self.network, context)

        def predict(_: None, level: Level) -> tuple[Prediction, None]:
            frontier = level.frontier
            inputs = level.pack(frontier.token_ids), level.pack(frontier.inherited)
            normed = network(frontier.valid.sum(-1), *inputs)
            return self.network.predict(context.target, normed, level.unpack), None

        inputs = rows.pack(roots_of(context)), rows.pack(state.hidden[context.seats])
        normed = network(rows.active.astype(jnp.int32), *inputs)
        root = self.network.predict(context.target, normed, lambda x: rows.unpack(x)[:, None])
        return draft_tree(context, budget, self.shape, root, predict)[0], state


def load_assistant(
    checkpoint: Checkpoint, target: Decoder, options: DrafterOptions
) -> AssistantNetwork:
    try:
        config = AssistantConfig.read(checkpoint.config, target.config)
    except ValueError as error:
        raise ValueError(
            f"{checkpoint.name} cannot draft for {target.info.name}: {error}"
        ) from None
    placement, every_token = fast_placement(target), np.arange(config.decoder.vocab_size)
    ordering = every_token if config.clusters else None
    tensors = {} if options.random_weights else dict(checkpoint.tensors)
    if config.clusters and tensors:
        ordering = tensors.get(_ORDERING)
        if ordering is None or not np.array_equal(np.sort(ordering, axis=None), every_token):
            raise ValueError(f"{checkpoint.name} needs a {_ORDERING} that lists each token once")
    blueprint = AssistantNetwork(config, replicated(ordering, target))
    check_fit(blueprint, placement, checkpoint.name)
    if options.random_weights:
        return models.random_weights(blueprint, placement, options.progress)
    if HEAD in tensors:  # It never embeds a token.
        tensors[EMBEDDING] = tensors.pop(HEAD)
    return load_weights(
        blueprint,
        tensors,
        placement,
        source=checkpoint.name,
        ignore={_ORDERING},
        progress=options.progress,
    )
