"""The table of parts, the most valuable first. A part's compiled programs serve the later ones."""

import argparse
import shlex
from pathlib import Path

import yaml

from benchmarks.gpu.runner import Part

ROOT = Path(__file__).parents[2]
RECIPE = ROOT / "configs/smollm2-135m-h100.yaml"
EVALUATION_FILES = ("spec_bench.jsonl", "humaneval_prompts.jsonl")
TRAINING_FILES = tuple(file["path"] for file in yaml.safe_load(RECIPE.read_text())["data"])
TEST_FOLDERS = ("decoding", "learned", "drafters", "sampling", "attention", "models")
TEST_WORKERS = 8
KINDS = ("eagle3", "dflash", "dspark", "dflash2", "multi_layer_eagle")
AS_RELEASED = "default-graphs+branches"  # Like the prefills of release 0.1.0 that failed.


def quote(path: Path | str) -> str:
    return shlex.quote(str(path))


def all_parts(args: argparse.Namespace) -> list[Part]:
    llama, qwen, experts, small = (
        quote(args.work / f"{name}.json")
        for name in ("Llama-3.1-8B", "Qwen3-8B", "Qwen3-30B-A3B", "SmolLM2-135M")
    )
    spec_bench, humaneval = (args.data / name for name in EVALUATION_FILES)
    drafter, peer, model = args.work / "eagle3", quote(args.peer_python), quote(args.model)
    trained = drafter / "model.safetensors"
    real = f"--model {model} --draft-model {quote(drafter)}"
    short = "--context 24 --tokens 8"

    def tests(name: str, selection: str) -> Part:
        options = f"-n {TEST_WORKERS} --maxprocesses {TEST_WORKERS} --dist worksteal"
        return Part(
            f"tests-{name}",
            f"`pytest --gpu`, {name}",
            [f"benchmarks.gpu.tests --gpu {options} {selection}"],
            toy="-n0 --collect-only",
            environment={"XLA_CLIENT_MEM_FRACTION": str(0.8 / TEST_WORKERS)},
        )

    def steps(name: str, about: str, options: str) -> Part:
        command = f"benchmarks.step_cost {llama} --tokens 256 {options}"
        return Part(name, about, [command], toy=f"{short} --nodes 4 --bandwidth 50")

    def paths(name: str, config: str, nodes: str, **environment: str) -> Part:
        hopper = f"benchmarks.step_cost {config} --context 4096 --sampling greedy --nodes {nodes}"
        return Part(
            f"other-gpus-{name}",
            "Hopper's path, then that of other GPUs, at a context of 4,096",
            [hopper, f"benchmarks.variant no-mosaic {hopper} --attention xla"],
            toy=f"{short} --nodes --bandwidth 50",
            environment=environment,
        )

    def family(name: str, **environment: str) -> Part:
        options = "--tokens 256 --sampling greedy --nodes 16"
        command = f"benchmarks.step_cost {quote(args.work / f'{name}.json')} {options}"
        about = f"Plain and lookup steps at {name}'s shape"
        toy = f"{short} --nodes 4 --bandwidth 50"
        return Part(f"steps-{name.lower()}", about, [command], toy=toy, environment=environment)

    def train(name: str, about: str, resumes: bool) -> Part:
        places = f"--model {model} --data {quote(args.data)} --output {quote(drafter)}"
        return Part(
            name,
            about,
            [f"benchmarks.recipe {quote(RECIPE)} {places}"],
            toy="--changes '{steps: 2, sequence_length: 128, generation: {max_new_tokens: 8}}'",
            needs=[args.data / name for name in TRAINING_FILES],
            resumes=resumes,
        )

    def end_to_end(batch: int) -> list[Part]:
        ours = f"benchmarks.peers.tuned {quote(spec_bench)} {real} --batch {batch}"
        toy, needs = f"--prompts 2 --tokens 8 --batch {min(batch, 4)}", [spec_bench, trained]
        return [
            Part(f"eagle-{batch}", f"The trained drafter at batch {batch}", [ours], toy, needs),
            Part(
                f"peers-{batch}",
                f"The trained drafter against transformers at batch {batch}",
                [f"{ours} --peer-python {peer}"],
                toy,
                [*needs, "torch", "transformers"],
            ),
        ]

    def batches(name: str, which: str, inputs: str, *needs: Path) -> Part:
        return Part(
            f"batches-{name}",
            "Batches of 16, 64 and 256 against plain decoding",
            [f"benchmarks.batch_sizes {inputs} --drafters {which} --sizes 16 64 256 --tokens 384"],
            toy="--sizes 4 --tokens 8 --rounds 1",
            needs=needs,
        )

    def shared_card(name: str, about: str, options: str = "") -> Part:
        command = f"benchmarks.shared_card {small} {options}"
        return Part(f"shared-card{name}", about, [command], toy="--prefills 30 --length 24")

    def drafter_step(name: str, options: str) -> Part:
        command = f"benchmarks.drafter_cost {qwen} {options}"
        about = "A learned drafter's step at Qwen3-8B's shape"
        return Part(f"drafter-{name}", about, [command], toy=f"{short} --chains-only")

    random_8b = f"--model {llama} --random-weights"
    # With HumanEval, there are 256 different prompts that are this short.
    real_135m = f"{quote(spec_bench)} {quote(humaneval)} {real} --longest 256"
    ignored = " ".join(f"--ignore tests/{name}" for name in TEST_FOLDERS)
    first_tests, *other_tests = (tests(name, f"tests/{name}") for name in TEST_FOLDERS)
    return [
        first_tests,
        steps("steps", "Plain and lookup steps at Llama-3.1-8B's shape", "--sampling greedy"),
        Part(
            "published",
            "Tokens/s from measured step times and a published accepted length",
            [f"benchmarks.published_length {llama}"],
            toy=short,
        ),
        paths("dense", llama, "32"),
        family("Qwen3.5-9B"),
        family("Gemma-4-31B", XLA_CLIENT_MEM_FRACTION="0.92"),
        Part(
            "steps-triton",
            "The same steps with XLA's choice of products, in place of cuBLAS alone",
            [f"benchmarks.variant triton benchmarks.step_cost {llama} --sampling greedy"],
            toy=f"{short} --nodes 4 --bandwidth 50",
        ),
        train("train", "An EAGLE-3 for SmolLM2-135M-Instruct", resumes=True),
        train("train-rest", "What is left of that training", resumes=False),
        *end_to_end(1),
        *end_to_end(64),
        *other_tests,
        tests("rest", f"tests {ignored}"),
        shared_card("", "20,000 prefills beside a busy process"),
        batches("8b-wrong", "wrong", random_8b),
        batches("135m-eagle", "model", real_135m, spec_bench, humaneval, trained),
        batches("135m-lookup", "lookup", real_135m, spec_bench, humaneval),
        batches("135m-wrong", "wrong", real_135m, spec_bench, humaneval),
        batches("8b-lookup", "lookup", random_8b),
        steps("steps-top-p", "Plain and lookup steps with top-p", "--sampling top-p"),
        # Its weights leave no room within JAX's default share of 80 GB.
        paths("experts", experts, "", XLA_CLIENT_MEM_FRACTION="0.92"),
        family("gpt-oss-20b"),
        family("Gemma-4-26B-A4B", XLA_CLIENT_MEM_FRACTION="0.92"),
        family("Qwen3.5-35B-A3B", XLA_CLIENT_MEM_FRACTION="0.97"),
        Part(
            "startup",
            "The first token at the 8B shape, cold and warm",
            [f"benchmarks.startup {llama} --random-weights --repeats 1"],
        ),
        Part(
            "concurrency",
            "Eight calls at once, and a batch of 256 that drains, at the 8B shape",
            [f"benchmarks.concurrency {llama} --random-weights --rows 256"],
            toy="--rows 4 --tokens 8 --repeats 1",
        ),
        *(drafter_step(kind, f"--kinds {kind}") for kind in KINDS),
        drafter_step("top-p", "--kinds dflash --sampling top-p"),
        shared_card("-graphs", "With XLA's default graphs", "--variant default-graphs"),
        shared_card("-branches", "With those and branches", f"--variant {AS_RELEASED}"),
        shared_card(
            "-xla", "Both, with XLA's attention", f"--variant {AS_RELEASED} --attention xla"
        ),
        shared_card("-pdl", "Both, without dependent launch", f"--variant {AS_RELEASED}+no-pdl"),
        Part("attention", "Attention beside XLA and cuDNN", ["benchmarks.attention"], toy="--toy"),
        Part("sampling", "Verification under each sampling option", ["benchmarks.sampling"]),
        steps("int8", "Steps with int8 weights", "--sampling greedy --quantize int8"),
        Part(
            "int8-135m",
            "What int8 weights cost in perplexity",
            [f"benchmarks.int8 {quote(spec_bench)} --model {model}"],
            needs=[spec_bench],
        ),
        Part(
            "training-speed",
            "A training step at Qwen3-8B's shape",
            [
                f"benchmarks.training --model {qwen} --prompt 254 --answer 768"
                " --draft-vocab-size 32000"
            ],
            toy="--documents 2 --prompt 8 --answer 16 --draft-vocab-size 64 --kinds eagle3",
        ),
        Part(
            "attention-torch",
            "Attention beside torch's too",
            [f"benchmarks.attention --torch-python {peer}"],
            toy="--toy",
            needs=["torch"],
        ),
        # Last, since it may leave the GPU in a loop that never ends until its process is killed.
        Part(
            "empty-condition",
            "A captured loop whose condition has no kernel",
            ["benchmarks.empty_condition"],
            toy="--size 8",
        ),
    ]
