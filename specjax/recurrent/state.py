"""One Gated DeltaNet layer's state for many rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax import cpu, trials
from specjax.attention import backends
from specjax.attention.layer_state import AcceptedPath, Forks
from specjax.attention.ragged import RaggedBatch
from specjax.attention.sharding import constrain, head_axes, heads_per_device, per_device
from specjax.hardware import HAS_MOSAIC_GPU, hardware, precision_for, storage_dtype
from specjax.recurrent import delta_rule, ragged
from specjax.recurrent.delta_rule import Tokens, Values
from specjax.recurrent.mixing import DeltaNetConfig, DeltaNetWeights, Projected
from specjax.recurrent.paths import Paths
from specjax.recurrent.trial import exercise


class Drafts(NamedTuple):
    """All that a commit needs of a pass: activations, and no matrix for any node."""

    conv_inputs: Float[Array, "T+remembered channels"]
    found: Any
    """A back end's arrays by token and key head."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RecurrentState:
    """Slots that each hold a text's float32 matrices, and its convolution's last inputs.

    A row reads one slot and may write another. So a fork is a row that reads a saved slot, and
    saving is leaving one behind: neither copies. This class is the XLA back end.
    """

    matrices: Float[Array, "slots h r v k"]
    recent: Array
    drafts: Drafts | None
    """Set from a pass over trees until its commit."""
    config: DeltaNetConfig = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})
    mesh: Mesh | None = field(metadata={"static": True})

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(cls)

    @staticmethod
    def create(
        slots: int,
        config: DeltaNetConfig,
        dtype: DTypeLike,
        *,
        implementation: str | None = None,
        mesh: Mesh | None = None,
    ) -> "RecurrentState":
        """It can be traced. `implementation` names attention's back end, as a preference."""
        dtype = jnp.dtype(dtype)
        return _choose(implementation, config, dtype, mesh).allocate(slots, config, dtype, mesh)

    @classmethod
    def allocate(
        cls, slots: int, config: DeltaNetConfig, dtype: jnp.dtype, mesh: Mesh | None
    ) -> Self:
        stored = storage_dtype(dtype)
        heads, group = config.key_heads, config.value_heads // config.key_heads
        matrices = cls._empty((slots, heads, group, config.value_dim, config.key_dim))
        recent = jnp.zeros((slots, config.conv_taps - 1, sum(config.conv_widths)), stored)
        axes = head_axes(mesh, heads)
        arrays = (
            constrain(matrices, mesh, P(None, axes)),
            constrain(recent, mesh, P(None, None, axes)),
        )
        return cls(*arrays, None, config, dtype, mesh)

    def read(
        self, weights: DeltaNetWeights, joined: Float[Array, "T width"], batch: RaggedBatch
    ) -> tuple[Float[Array, "T values"], Self]:
        """The second product's input, from the first's output. Drafts wait for `commit_all`."""

        def on_own_heads(state: Self, weights: Any, joined: Array, paths: Paths) -> Any:
            config = state.config.share(sum(state.config.widths) // joined.shape[-1])
            projected = Projected.of(config, weights, joined)
            known = (paths.sources >= 0)[:, None, None]
            recent = jnp.where(known, state.recent[paths.sources], 0).view(state.dtype)
            conv_inputs = jnp.concatenate([projected.conv_inputs, jax.lax.collapse(recent, 0, 2)])
            # Or XLA reads the old inputs again where it writes the new, and for that copies all.
            conv_inputs = jax.lax.optimization_barrier(conv_inputs)
            mixed, matrices, found = state._mix(config, weights, projected, conv_inputs, paths)
            state = replace(state, matrices=matrices)
            if has_trees:  # Given two updates in one step, XLA would copy `recent`.
                return mixed, replace(state, drafts=Drafts(conv_inputs, found))
            return mixed, state._remember(conv_inputs, paths, paths.tree_starts - 1, paths.trunks)

        has_trees, by_head = batch.tree_limit > 0, P(None, self._heads)
        specs = self._specs(False), DeltaNetWeights.specs(self._heads), by_head, P()
        run = per_device(on_own_heads, self.mesh, specs, (by_head, self._specs(has_trees)))
        paths = Paths.of(batch, self.config.conv_taps)
        return run(replace(self, drafts=None), weights, joined, paths)

    @classmethod
    def commit_all(cls, states: Sequence[Self], path: AcceptedPath) -> tuple[Self, ...]:
        """Adds the accepted drafts' updates to the state after their trunk."""
        first = states[0]
        if first.drafts is None:
            return tuple(states)
        paths = Paths.of(path.batch.padded(len(first.drafts.found[0])), first.config.conv_taps)
        accepted = paths.tree_starts[:, None] + path.drafts

        def on_own_heads(state: Any, paths: Paths, accepted: Array, counts: Array) -> Any:
            matrices = state._accept(state.drafts.found, paths, accepted, counts)
            last = accepted[jnp.arange(len(counts)), counts - 1]
            last = jnp.where(counts > 0, last, paths.tree_starts - 1)
            state = state._remember(state.drafts.conv_inputs, paths, last, paths.trunks + counts)
            return replace(state, matrices=matrices, drafts=None)

        specs = first._specs(True), P(), P(), P()
        run = jax.jit(per_device(on_own_heads, first.mesh, specs, first._specs(False)))
        return tuple(run(state, paths, accepted, path.counts) for state in states)

    def fork(self, forks: Forks) -> Self:
        return self

    @staticmethod
    def _empty(shape: tuple[int, ...]) -> Array:
        return jnp.zeros(shape, jnp.float32)

    def _mix(
        self,
        config: DeltaNetConfig,
        weights: DeltaNetWeights,
        projected: Projected,
        conv_inputs: Array,
        paths: Paths,
    ) -> tuple[Array, Array, Any]:
        """What `read` gives, the new matrices, and what `_accept` needs."""
        tokens = projected.tokens(config, weights, [conv_inputs[tap] for tap in paths.taps.T])
        outputs, matrices, found = self._recur(tokens, paths)
        mixed = projected.gated(config, weights, outputs)
        return jnp.where(paths.batch.valid[:, None], mixed, 0), matrices, found

    def _recur(self, tokens: Tokens, paths: Paths) -> tuple[Values, Array, Any]:
        precision, matrices = precision_for(self.dtype), self.matrices
        known = (paths.sources >= 0)[:, None, None, None, None]
        states = jnp.where(known, matrices[paths.sources], 0)
        outputs = updates = jnp.zeros_like(tokens.v)
        if paths.trunk_limit:
            states, outputs = ragged.read_trunks(tokens, paths, states, precision)
            matrices = _put(matrices, paths.targets, paths.trunks, states)
        if paths.batch.tree_limit:
            drafted, updates = ragged.read_trees(tokens, paths, states, precision)
            outputs = jnp.where(paths.ancestors.any(-1)[:, None, None, None], drafted, outputs)
        return outputs, matrices, (tokens.k, updates, tokens.log_decay)

    def _accept(
        self, found: Any, paths: Paths, accepted: Int[Array, "B n"], counts: Int[Array, " B"]
    ) -> Array:
        k, updates, log_decay = ragged.take_tokens(found, accepted, counts)
        states, precision = self.matrices[paths.targets], precision_for(self.dtype)
        states = delta_rule.accept(states, k, updates, log_decay, precision)
        return _put(self.matrices, paths.targets, counts, states)

    def _remember(self, conv_inputs: Array, paths: Paths, last: Array, counts: Array) -> Self:
        """Keeps the convolution's inputs up to each row's `last` token."""
        recent = conv_inputs[paths.taps[last, 1:]].view(self.recent.dtype)
        return replace(self, recent=_put(self.recent, paths.targets, counts, recent))

    @property
    def _heads(self) -> tuple[str, ...] | None:
        return head_axes(self.mesh, self.config.key_heads)

    def _specs(self, with_drafts: bool) -> Self:
        by_head: Any = P(None, self._heads)
        drafts = Drafts._make([by_head] * len(Drafts._fields)) if with_drafts else None
        by_channel: Any = P(None, None, self._heads)
        return replace(self, matrices=by_head, recent=by_channel, drafts=drafts)


def _put(held: Array, slots: Int[Array, " B"], counts: Int[Array, " B"], new: Array) -> Array:
    return held.at[jnp.where(counts > 0, slots, len(held))].set(new, mode="drop")


def _choose(
    preferred: str | None, config: DeltaNetConfig, dtype: jnp.dtype, mesh: Mesh | None
) -> type[RecurrentState]:
    """The kernels are imported on first use, so that `import specjax` loads no Numba or Pallas."""
    dims = config.key_dim, config.value_dim
    if preferred in (None, "cpu") and hardware() == "cpu" and backends.is_single_device(mesh):
        fits = max(dims) * max(config.conv_taps, 4) <= 4 * cpu.CHUNK
        if fits and not (dims[0] % cpu.LANES or dims[1] % cpu.PANEL) and cpu.has_kernels(dtype):
            from specjax.recurrent.cpu_state import CpuState

            return CpuState
    wants_hopper = HAS_MOSAIC_GPU and (preferred or backends.native_kernel()) == "pallas_gpu"
    if wants_hopper and dims[0] in (64, 128) and dims[1] % 64 == 0:
        from specjax.recurrent.hopper import HopperState

        own = config.share(config.key_heads // heads_per_device(mesh, config.key_heads))
        kinds = RecurrentState, HopperState
        if not trials.failure(
            trials.DELTA, (own,), lambda by_kernel: exercise(kinds[by_kernel], own)
        ):
            return HopperState
    return RecurrentState
