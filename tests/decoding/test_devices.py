"""Which devices an engine uses, how much of their memory, and what its steps are sized for."""

import gc
import json
import sys
import time
from dataclasses import replace

import jax
import numpy as np
import pytest

import specjax
from benchmarks.gpu.shapes import SHAPES
from specjax import hardware
from specjax.decoding import cache_memory
from specjax.decoding.runner import Runner, Weights
from specjax.drafters.learned import DrafterConfig, load_learned, random_network
from specjax.models import count_bytes
from tests.decoding.cases import TEXT, assert_all_pages_free, assert_same
from tests.models.cases import config_of, expected, tensors_of
from tests.support import TARGETS

CASE = "qwen3_moe"


def devices_of(tree):
    return set().union(*(array.devices() for array in jax.tree.leaves(tree)))


def test_an_engine_stays_on_the_default_device_that_it_was_loaded_under(caplog):
    chosen, prompt = jax.devices()[1], expected(CASE)["input_ids"][0].tolist()
    with jax.default_device(chosen):
        model = specjax.load_model(TARGETS / CASE)
    engine = specjax.load(model, [TARGETS / CASE, "lookup"], draft_tokens=2, max_length=64)
    engine.update_weights({"model.norm.weight": tensors_of(CASE)["model.norm.weight"]})
    [answer] = engine.generate([prompt], temperature=0, max_new_tokens=4, ignore_eos=True)
    logits = engine.model([prompt + answer.token_ids])
    assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == answer.token_ids
    assert devices_of((engine.model, engine._drafter, engine._scheduler.runner.state, logits)) == {
        chosen
    }
    assert not caplog.text


def test_kernels_are_chosen_for_the_default_device(monkeypatch):
    gpu = type("Gpu", (), {"device_kind": "NVIDIA H100"})
    cpus = jax.local_devices()
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: cpus if backend else [gpu])
    assert hardware.hardware() == "hopper"
    for default in ("cpu", cpus[1]):
        with jax.default_device(default):
            assert hardware.hardware() == "cpu"


def test_idle_devices_are_mentioned_once_and_only_without_a_mesh(caplog):
    specjax.load(TARGETS / CASE, TARGETS / "qwen3")
    assert caplog.text.count("Using one of 8 devices") == 1
    specjax.load_model(TARGETS / CASE, mesh=jax.make_mesh((2,), ("model",)))
    assert len(caplog.records) == 1


@pytest.mark.parametrize(("asked", "used"), [(None, "float16"), ("bfloat16", "bfloat16")])
def test_a_t4_gets_float16_unless_asked_otherwise(asked, used, tmp_path, monkeypatch, caplog):
    (tmp_path / "config.json").write_text(json.dumps(config_of(CASE, dtype="bfloat16")))
    for package in ("checkpoints", "decoding"):
        monkeypatch.setattr(f"specjax.{package}.loading.predates_ampere", lambda mesh: True)
    assert specjax.load(tmp_path, dtype=asked, random_weights=True).model.dtype == used
    assert ("has no bfloat16" in caplog.text) == bool(asked)


class TestAtAnH100sSizes:
    TOTAL = int(0.75 * 85e9)

    @pytest.fixture(autouse=True)
    def card(self, monkeypatch):
        self.model = specjax.checkpoints.abstract_model(SHAPES["Llama-3.1-8B"])
        self.weights = self.used = count_bytes(self.model)
        monkeypatch.setattr(cache_memory, "hardware", lambda: "hopper")
        monkeypatch.setattr(cache_memory, "total_bytes", lambda device: self.TOTAL)
        monkeypatch.setattr(cache_memory, "free_bytes", lambda device: self.TOTAL - self.used)
        monkeypatch.setattr(cache_memory, "_PROMISES", type(cache_memory._PROMISES)())
        monkeypatch.setattr(Runner, "weights", lambda _, n, model, __: Weights(n, model, []))
        placed = jax.sharding.SingleDeviceSharding(jax.devices()[0])
        self.model = jax.tree.map(lambda x: x.update(sharding=placed), self.model)

    def allocate(self, engine):
        engine._scheduler.runner.state = ["allocated"]
        self.used += engine._sizes.cache_bytes

    @pytest.mark.parametrize("called_first", [False, True])
    def test_plain_a_second_engine_and_new_weights_fit_at_once(self, called_first):
        first = specjax.load(self.model)
        if called_first:
            self.allocate(first)
        plain, second = first.plain(), specjax.load(self.model)
        caches = [engine._sizes.cache_bytes for engine in (first, plain, second)]
        assert 2 * self.weights + sum(caches) < self.TOTAL - 3e9
        assert plain._sizes.num_pages == first._sizes.num_pages and first.max_length > 80_000
        assert second.max_length > 40_000

    def test_an_engine_that_is_gone_holds_nothing_back(self):
        lengths = []
        for _ in range(4):
            lengths.append(specjax.load(self.model).max_length)
            gc.collect()
        assert len(set(lengths)) == 1

    def test_a_max_length_that_was_asked_for_gets_its_memory(self):
        assert specjax.load(self.model, max_length=131072).plain().max_length == 131072

    def test_new_weights_take_the_caches_place_when_memory_is_short(self):
        engine = specjax.load(self.model, cache_bytes=40 * 10**9)
        released = []
        engine._scheduler.release = lambda keep_learned: released.append(keep_learned)
        engine.update_weights({})
        assert not released
        self.allocate(engine)
        engine.update_weights({})
        assert released == [True]


def test_steps_of_static_attention_follow_the_live_length(monkeypatch):
    options = {"max_length": 2400, "attention": "xla", "batch_size": 4}
    greedy = {"temperature": 0, "ignore_eos": True}
    calls = [([TEXT[:700]], 400), ([TEXT[:5], TEXT[9:1500], TEXT[3:40]], 8), ([TEXT[:5]], 8)]
    reference = specjax.load(TARGETS / "qwen3", None, max_length=2400)
    wanted = [reference.generate(prompts, max_new_tokens=n, **greedy) for prompts, n in calls]

    blocks, launch = [], Runner.launch
    monkeypatch.setattr(hardware, "BRANCHING_HARDWARE", ())
    monkeypatch.setattr(Runner, "launch", lambda *x: blocks[-1].add(x[1].blocks) or launch(*x))
    engine = specjax.load(TARGETS / "qwen3", None, **options)
    # Without headroom the first answer outgrows its program, and has to wait for the next.
    monkeypatch.setattr("specjax.decoding.budget.HEADROOM", 1)
    monkeypatch.setattr("specjax.decoding.scheduler._GROWTH", 1)
    for (prompts, count), answers in zip(calls, wanted):
        blocks.append(set())
        assert_same(engine.generate(prompts, max_new_tokens=count, **greedy), answers)
    assert blocks[0] == {4, 8} and 8 in blocks[1] and blocks[2] == {4}
    assert_all_pages_free(engine)


def test_a_long_prompt_behind_a_paused_call_gets_its_program(monkeypatch):
    monkeypatch.setattr(hardware, "BRANCHING_HARDWARE", ())
    engine = specjax.load(TARGETS / "qwen3", None, max_length=2400, attention="xla", batch_size=1)
    options = {"temperature": 0, "max_new_tokens": 900, "ignore_eos": True}
    paused = engine.completions([[1]] * 3000, **options | {"max_new_tokens": 2})
    next(paused)
    [call] = engine._scheduler._queue
    while not call.paused:
        time.sleep(0.05)
    [answer] = engine.submit(TEXT[:2300], **options).result(timeout=120)
    assert len(answer.token_ids) == 100 and call.waiting


def test_mtp_modules_with_experts_draft_alike_on_a_mesh():
    def drafts(mesh):
        model = specjax.load_model(TARGETS / CASE, mesh=mesh)
        config = DrafterConfig.for_target(model.config, "multi_layer_eagle")
        fields = config_of(CASE, num_hidden_layers=1, mlp_only_layers=[], decoder_sparse_step=1)
        network = random_network(replace(config, decoder_fields=fields, depth=2), model)
        assert network.config.decoder.layers[0].experts
        engine = specjax.load(model, load_learned(network, top_k=1), max_length=32)
        return engine.propose([TEXT[:9]]).proposal_token_ids.tolist()

    alone = drafts(None)
    assert min(alone[0]) >= 0 and drafts(jax.make_mesh((2,), ("model",))) == alone


def test_the_hosts_work_in_a_step_does_not_grow_with_the_replicas(monkeypatch):
    def lines_per_step(replicas):
        mesh = jax.make_mesh((replicas,), ("data",))
        engine = specjax.load(TARGETS / "qwen3", None, mesh=mesh, batch_size=8, max_length=64)
        turns, turn = [], engine._scheduler.turn

        def trace(frame, event, argument):
            turns[-1] += event == "line"
            return trace if "/specjax/" in frame.f_code.co_filename else None

        def counted():
            turns.append(0)
            sys.settrace(trace)
            try:
                return turn()
            finally:
                sys.settrace(None)

        engine._scheduler.turn = counted
        engine.generate([[n] for n in range(8)], max_new_tokens=40, ignore_eos=True)
        return np.median(turns)

    assert 100 < lines_per_step(8) <= lines_per_step(2)
