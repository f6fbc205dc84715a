"""One of two processes that generate together. `test_generation.py` starts them."""

import json
import sys
import time

import jax
import numpy as np
from jax.sharding import Mesh

from tests.decoding.cases import load_adaptive
from tests.models.cases import expected, tensors_of
from tests.support import TARGETS

CASE = "hunyuan_cla"


def main(address, rank):
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    # The model axis crosses the processes, so neither holds all of the weights.
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)).T, ("data", "model"))
    # Adaptive, so that the hosts must agree on timings and on when a program is ready.
    engine = load_adaptive(TARGETS / CASE, mesh=mesh, batch_size=2, max_length=64)

    def generate(temperature):
        prompts = expected(CASE)["input_ids"].tolist()
        completions = engine.generate(prompts, temperature=temperature, max_new_tokens=24)
        return [completion.token_ids for completion in completions]

    results = {"greedy": generate(0), "unseeded": generate(1.0)}
    engine.reset()
    cancelled = engine.submit([1, 2, 3], ignore_eos=True)
    time.sleep(0.01 * int(rank))
    cancelled.cancel()
    tensors = tensors_of(CASE)
    engine.update_weights({"model.norm.weight": -tensors["model.norm.weight"]})
    results["negated"] = generate(0)
    engine.update_weights(tensors)
    results["updated"] = generate(0)
    head = engine.model.head
    held = {shard.index[0].start: shard.data.size for shard in head.addressable_shards}
    print(json.dumps(results | {"share": sum(held.values()) / head.size}))


if __name__ == "__main__":
    main(*sys.argv[1:])
