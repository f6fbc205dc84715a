"""What a traced program asks of a TPU, which lowering does not check."""

import math
from typing import NamedTuple

from jax.extend.core import jaxprs_in_params

from specjax.attention.tpu.parts import vmem_bytes


class Kernel(NamedTuple):
    name: str
    vmem: int
    smem: int
    vmem_limit: int | None
    blocks: list[tuple[int, ...]]


def equations(jaxpr):
    """Those of loops, branches and calls too, but not those inside kernels."""
    for eqn in jaxpr.eqns:
        yield eqn
        if eqn.primitive.name != "pallas_call":
            for inner in jaxprs_in_params(eqn.params):
                yield from equations(inner)


def scattered_shapes(jaxpr):
    scatters = (eqn for eqn in equations(jaxpr) if eqn.primitive.name.startswith("scatter"))
    return {eqn.invars[0].aval.shape for eqn in scatters}


def kernels(jaxpr):
    """The memory of each kernel's scalar tables, its scratch, and two buffers for each block."""
    return [_describe(eqn) for eqn in equations(jaxpr) if eqn.primitive.name == "pallas_call"]


def _describe(eqn):
    mapping = eqn.params["grid_mapping"]
    blocks = [block.transformed_block_aval for block in mapping.block_mappings]
    tables = [x.aval for x in eqn.params["jaxpr"].invars[: mapping.num_index_operands]]
    refs = [*tables, *blocks, *blocks, *mapping.scratch_avals]
    in_vmem = [x for x in refs if str(x.memory_space) not in ("smem", "any", "semaphore_mem")]
    in_smem = [x for x in refs if str(x.memory_space) == "smem"]
    return Kernel(
        name=eqn.params["name"],
        vmem=sum(vmem_bytes(x.shape, x.dtype) for x in in_vmem),
        smem=sum(4096 * -(-math.prod(x.shape) // 1024) for x in in_smem),
        vmem_limit=eqn.params["compiler_params"].vmem_limit_bytes,
        blocks=[x.shape for x in blocks],
    )
