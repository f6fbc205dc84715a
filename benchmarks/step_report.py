"""What the compiler makes of the engine's own step, for a GPU that need not be there.

python -m benchmarks.step_report Llama-3.1-8B/config.json --device a100 --mesh model=4
"""

import argparse
import json
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from benchmarks.absent_gpus import GPUS, Report, compile_for, missing_tool
from benchmarks.drafter_cost import published_shape
from benchmarks.workload import print_header, print_row
from specjax.checkpoints import Checkpoint, abstract_model
from specjax.decoding.budget import Budget, Load
from specjax.decoding.programs import Programs
from specjax.decoding.sizes import EngineSettings, size_engine
from specjax.drafters import DrafterOptions, as_proposer
from specjax.drafters.learned import KINDS, DrafterConfig, layouts, load_learned
from specjax.drafters.learned.assistant import AssistantConfig, AssistantNetwork, AssistantProposer
from specjax.drafters.learned.loading import NETWORKS
from specjax.drafters.trees import TreeShape
from specjax.models import Decoder, ModelConfig, abstract_weights
from specjax.models.fields import text_config
from specjax.sampling import SamplingBatch, SamplingParams

PROGRAMS = ("decode", "prefill", "first")


@dataclass(frozen=True)
class Step:
    """An engine, and the load for which it chooses a program."""

    config: Mapping[str, Any]
    drafter: Any = None
    """None, "lookup", "mtp", a learned kind, a `DrafterConfig`, a config.json, or a list."""
    program: str = "decode"
    """Or "prefill", or "first" for the prefill that stands in until the others are compiled."""
    rows: int = 1
    """Of one replica."""
    context: int = 512
    sampling: Mapping[str, Any] = field(default_factory=dict)
    dtype: str | None = None
    quantize: str | None = None
    tree: Mapping[str, int] = field(default_factory=dict)
    """A learned drafter's `depth` and `top_k`."""
    settings: Mapping[str, Any] = field(default_factory=dict)

    def with_layers(self, layers: int) -> "Step":
        """The same with another depth, or the least with full attention and the taps' layers."""
        old, given = self.config["num_hidden_layers"], self.drafter
        members = [
            _learned(x, self.config) for x in (given if isinstance(given, list) else [given])
        ]
        kinds = ModelConfig.from_dict(self.config).layers
        first_full = next((i for i, x in enumerate(kinds) if x.attention and not x.window), 0)
        layers = max(
            layers, first_full + 1, *(len(getattr(member, "taps", ())) - 1 for member in members)
        )

        def resized(name: str, value: Any) -> Any:
            per_layer = isinstance(value, list) and len(value) == old and name != "eos_token_id"
            return (value * layers)[:layers] if per_layer else value

        def moved(drafter: Any) -> Any:
            if not isinstance(drafter, DrafterConfig):
                return drafter
            return replace(drafter, taps=tuple(range(layers + 1))[-len(drafter.taps) :])

        config = {name: resized(name, value) for name, value in self.config.items()}
        config |= {"num_hidden_layers": layers, "num_kv_shared_layers": 0}
        return replace(self, config=config, drafter=given and list(map(moved, members)))


def lower(mesh: Mesh, step: Step) -> jax.stages.Lowered:
    """The program that the engine would run, from its own `Budget` and `Programs`."""
    settings = EngineSettings(**step.settings)
    model = abstract_model(step.config, dtype=step.dtype, quantize=step.quantize, mesh=mesh)
    drafter, fixed = _abstract_drafter(step.drafter, step, model), settings.draft_tokens is not None
    if drafter is not None:
        chains = settings.verifier in ("rejection", "block")
        options = DrafterOptions(fixed_budget=fixed, chains=chains, attention=settings.attention)
        drafter = as_proposer(drafter).bind(model, options)
    sizes = size_engine(model, drafter, settings)
    if step.rows > sizes.rows or step.context >= sizes.max_length:
        raise ValueError(
            f"the engine runs at most {sizes.rows} rows of fewer than {sizes.max_length} tokens"
        )
    params = SamplingParams(**step.sampling).resolve({}, model.config.vocab_size)
    request = SamplingBatch.for_request(params, prompt_length=1, max_length=sizes.max_length)
    needs = request.needs(prompt_logprobs=params.prompt_logprobs)
    budget = Budget(sizes, drafter, fixed, untimed=False)
    blocks = step.rows * sizes.blocks_for(sizes.pages_for(step.context + sizes.max_drafts + 1))
    load = Load(step.rows, step.rows, 0, step.context, needs, blocks)
    if step.program == "decode":
        shape = budget.wishes(load, step.context)[0][0]
    else:
        choose = budget.first_shape if step.program == "first" else budget.best_prefill
        shape = choose(load._replace(unread=step.context))
    return Programs(model, drafter, sizes, settings).lower(shape)


def compile_step(step: Step, gpu: str, mesh_shape: Mapping[str, int] | None = None) -> Report:
    """Unless the step says otherwise, its cache takes a quarter of each GPU."""
    count = math.prod((mesh_shape or {}).values())
    settings = {"cache_bytes": GPUS[gpu].memory_bytes // 4 * count, **step.settings}
    return compile_for(gpu, lower, replace(step, settings=settings), mesh_shape=mesh_shape)


def summarize(step: Step, gpu: str, mesh_shape: Mapping[str, int] | None) -> dict[str, float]:
    """A layer's launches are what further layers add to those of a shallow copy."""
    layers = step.config["num_hidden_layers"]
    shallow = step.with_layers(2)
    other_step = (
        shallow if shallow.config["num_hidden_layers"] < layers else step.with_layers(layers + 2)
    )
    others = other_step.config["num_hidden_layers"]
    report, other = (compile_step(each, gpu, mesh_shape) for each in (step, other_step))
    return {
        "host_reads": report.host_reads,
        "launches_per_layer": round((report.launches - other.launches) / (layers - others), 1),
        "gathered_weight_bytes": report.gathered_weight_bytes,
        "temporary_bytes": report.temporary_bytes,
    }


def _learned(drafter: Any, config: Mapping[str, Any]) -> Any:
    """The config of a kind or of a published file. Other drafters stay as they are."""
    if drafter == "mtp":
        if not layouts.layout_of(config):
            raise ValueError("the config has no MTP modules")
        return layouts.read_config(config, ModelConfig.from_dict(config), None)
    if isinstance(drafter, Mapping) and layouts.layout_of(drafter) not in (
        None,
        layouts.qwen_module,
    ):
        return layouts.read_config(drafter, ModelConfig.from_dict(config), None)
    return published_shape(ModelConfig.from_dict(config), drafter) if drafter in KINDS else drafter


def _abstract_drafter(drafter: Any, step: Step, model: Decoder) -> Any:
    if isinstance(drafter, list):
        return [_abstract_drafter(member, step, model) for member in drafter]
    if isinstance(drafter := _learned(drafter, step.config), DrafterConfig):
        ids = jax.ShapeDtypeStruct((drafter.draft_vocab_size,), jnp.int32)
        network = NETWORKS[drafter.kind](drafter, ids if drafter.has_reduced_vocabulary else None)
        return load_learned(abstract_weights(network, model.placement), **step.tree)
    if isinstance(drafter, Mapping) and drafter.get("model_type") in layouts.ASSISTANT_TYPES:
        config = AssistantConfig.read(drafter, model.config)
        ordering = jax.ShapeDtypeStruct((model.config.vocab_size,), jnp.int32)
        network = AssistantNetwork(config, ordering if config.clusters else None)
        return AssistantProposer(abstract_weights(network, model.placement), TreeShape(**step.tree))
    if isinstance(drafter, Mapping):
        return abstract_model(drafter, dtype=model.dtype, quantize=step.quantize, mesh=model.mesh)
    return drafter


def _mesh_shape(text: str) -> dict[str, int]:
    shape = {name: int(size) for name, size in (axis.split("=") for axis in text.split(","))}
    if min(shape.values()) < 1:
        raise ValueError
    return shape


def _read_step(args: argparse.Namespace) -> Step:
    names = [name for name in args.drafter or ["lookup"] if name != "none"]
    drafters = [
        name if name in ("lookup", "mtp", *KINDS) else Checkpoint(name).config for name in names
    ]
    sampling = {name: getattr(args, name) for name in ("temperature", "top_p", "top_k")}
    config = text_config(Checkpoint(args.config).config)
    ModelConfig.from_dict(config)
    if min(args.rows, args.context) < 1:
        raise ValueError("--rows and --context must be at least 1")
    return Step(
        config,
        drafters or None,
        args.program,
        args.rows,
        args.context,
        {name: value for name, value in sampling.items() if value is not None},
        args.dtype,
        args.quantize,
        settings={"attention": args.attention, "draft_tokens": args.draft_tokens},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a config.json, a folder or a hub name")
    parser.add_argument("--device", nargs="+", choices=GPUS, default=["h100"])
    parser.add_argument(
        "--drafter",
        action="append",
        help=f"none, lookup (the default), mtp, {', '.join(KINDS)}, or a config; repeatable",
    )
    parser.add_argument("--program", choices=PROGRAMS, default="decode")
    parser.add_argument("--rows", type=int, default=1, help="of one replica")
    parser.add_argument("--context", type=int, default=512, help="the tokens of each row")
    parser.add_argument("--mesh", type=_mesh_shape, metavar="data=2,model=4")
    parser.add_argument("--temperature", type=float)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--draft-tokens", type=int)
    parser.add_argument("--dtype")
    parser.add_argument("--quantize")
    parser.add_argument("--attention")
    parser.add_argument("--json", action="store_true", help="one object for each device")
    args = parser.parse_args()
    if missing := missing_tool():
        sys.exit(missing)
    try:
        step = _read_step(args)
        for index, gpu in enumerate(args.device):
            figures = summarize(step, gpu, args.mesh)
            if args.json:
                print(json.dumps(figures), flush=True)
                continue
            if not index:
                print_header(f"The {args.program} step of {args.config}", ["device", *figures])
            print_row(gpu, *(f"{figure:,}" for figure in figures.values()))
    except ValueError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
