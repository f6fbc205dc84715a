"""The recurrent state on a CPU, read and written by Numba kernels."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from specjax.attention.cpu_kernels import ALLOCATE
from specjax.cpu.launch import Updated, launch
from specjax.recurrent import cpu_kernels
from specjax.recurrent.mixing import DeltaNetConfig, DeltaNetWeights, Projected
from specjax.recurrent.paths import Paths
from specjax.recurrent.state import RecurrentState


@dataclass(frozen=True)
class CpuState(RecurrentState):
    """A head's matrix is stored as `[panels, key_dim, PANEL]`, and each panel is independent."""

    @staticmethod
    def _empty(shape: tuple[int, ...]) -> Array:
        """Left unwritten, so the system backs a slot only once it is used."""
        return launch(ALLOCATE, matrices=jax.ShapeDtypeStruct(shape, jnp.float32))["matrices"]

    def _mix(
        self,
        config: DeltaNetConfig,
        weights: DeltaNetWeights,
        projected: Projected,
        conv_inputs: Array,
        paths: Paths,
    ) -> tuple[Array, Array, Any]:
        gate, heads = projected.output_gate, projected.beta.shape
        by_key_head = jax.ShapeDtypeStruct((*heads[:2], config.key_dim), jnp.float32)
        by_value_head = jax.ShapeDtypeStruct((*heads, config.value_dim), jnp.float32)
        written = launch(
            cpu_kernels.MIX,
            **self._layout(projected.log_decay, paths.targets),
            tokens=len(gate),
            conv_taps=config.conv_taps,
            eps=config.eps,
            row_starts=paths.batch.row_starts,
            trunks=paths.trunks,
            sources=paths.sources,
            taps=paths.taps,
            tree_bits=paths.batch.tree_bits,
            conv_inputs=conv_inputs,
            conv=weights.conv.astype(self.dtype),
            norm_scale=weights.norm_scale.astype(self.dtype),
            beta=projected.beta,
            gate=gate,
            q=by_key_head,
            k=by_key_head,
            overlaps=jax.ShapeDtypeStruct(heads[:2], jnp.float32),
            updates=by_value_head,
            outputs=by_value_head,
            mixed=jax.ShapeDtypeStruct(gate.shape, gate.dtype),
        )
        found = written["k"], written["updates"], projected.log_decay
        return written["mixed"], written["matrices"], found

    def _accept(self, found: Any, paths: Paths, accepted: Array, counts: Array) -> Array:
        k, updates, log_decay = found
        return launch(
            cpu_kernels.ACCEPT,
            **self._layout(log_decay, paths.targets),
            depth=accepted.shape[1],
            accepted=accepted.astype(jnp.int32),
            counts=counts.astype(jnp.int32),
            k=k,
            updates=updates,
        )["matrices"]

    def _layout(self, log_decay: Array, targets: Array) -> dict[str, Any]:
        sizes = zip(("slots", "heads", "group", "value_dim", "key_dim"), self.matrices.shape)
        return dict(sizes) | {
            "rows": len(targets),
            "targets": targets.astype(jnp.int32),
            "decay": jnp.exp(log_decay),
            "matrices": Updated(self.matrices),
        }
