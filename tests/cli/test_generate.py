import dataclasses
import inspect
import re
import subprocess
import sys

import jax
import pytest

import specjax
from specjax import cli
from specjax.cli import startup
from specjax.cli.options import DEFAULT_MODEL, SamplingOptions
from tests.cli.conftest import MARKUP, records


def test_streams_text_to_stdout_and_statistics_to_stderr(run):
    result = run("generate", "Hello")
    assert (result.code, result.out) == (0, "HI 日🙂\n")
    assert re.search(r"11 tokens: [\d.]+ tokens per step, [\d.]+ tokens per second", result.err)
    assert result.loads[0]["model"] == DEFAULT_MODEL


def test_raw_piped_prompt_with_a_stop_string(run):
    result = run("generate", "--raw", "--stop", "h", stdin=b"\xef\xbb\xbfc\r\n")
    assert result.out == "defg\n"


def test_system_message_and_template_variables(run):
    extras = ("--system", "S", "--chat-template-kwargs", '{"opener": "w"}')
    [record] = records(run("generate", "U", *extras, "--json", "--prompt-logprobs").out)
    assert bytes(record["prompt_token_ids"]) == b"system: S\nuser: U\nw"
    assert (record["text"], record["finish_reason"]) == ("xyz", "stop")
    assert record["prompt_logprobs"][0] is None


def test_json_has_the_engines_samples(run, engine):
    options = ("--seed", 7, "-n", 3, "--max-new-tokens", 6, "--logit-bias", "48=-inf,49=1")
    logprobs = ("--top-k", 9, "--logprobs", 12, "--logprobs-mode", "processed")
    result = run("generate", "1", "--raw", "--json", *options, *logprobs)
    bias = {48: -float("inf"), 49: 1}
    expected = engine.generate("1", seed=7, n=3, max_new_tokens=6, top_k=9, logit_bias=bias)
    assert [record["text"] for record in records(result.out)] == [each.text for each in expected]
    assert len(records(result.out)[0]["top_logprobs"][0]) == 9
    assert "Infinity" not in result.out


def test_color_marks_accepted_drafts(run):
    result = run("generate", "a", "--raw", "--color", "--max-new-tokens", 9)
    assert result.out == "b\x1b[32mcde\x1b[0mf\x1b[32mghi\x1b[0mj\n"


def test_a_pipe_gets_the_very_text_and_a_terminal_no_escape(run, monkeypatch):
    assert run("generate", "!", "--raw").out == f"{MARKUP}\n"
    assert run("generate", "!", "--raw", "--color").out == "\\x1b[/]<&$\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run("generate", "!", "--raw").out == "\\x1b[/]<&$\n"


def test_load_options_reach_load(run, folder):
    drafters = ("--drafter", folder, "--drafter", "lookup", "--draft-depth", 3)
    [options] = run(
        "generate", "a", *drafters, "--mesh", "data=2, model=4", "--quantize", "int8"
    ).loads
    assert dict(options["mesh"].shape) == {"data": 2, "model": 4}
    assert [drafter.shape.depth for drafter in options["drafter"]] == [3, 3]
    assert options["quantize"] == "int8"
    assert options.keys() == inspect.signature(specjax.load).parameters.keys()
    assert run("generate", "a", "--drafter", "none").loads[0]["drafter"] is None


def test_every_sampling_setting_is_an_option():
    ours, theirs = map(dataclasses.fields, (SamplingOptions, specjax.SamplingParams))
    assert [field.name for field in ours] == [field.name for field in theirs]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "The prompt is empty"),
        (["a", "--top-p", 2], "top_p must be"),
        (["a", "--stop", ""], "stop must be"),
        (["a", "--logit-bias", "5"], "--logit-bias is '5'"),
        (["a", "--logprobs", 1], "add --json"),
        (["a", "--mesh", "data=2,data=2"], "--mesh is"),
        (["a", "--mesh", "data=99"], "there are 8 devices"),
        (["a", "--chat-template-kwargs", "[1]"], "write a JSON object"),
        (["a", "--raw", "--system", "S"], "drop --raw"),
        (["a", "--drafter", "./[bold]\x1b[2J"], r"./[bold]\x1b[2J does not exist"),
        (["a", "--input", "x"], "not both"),
        (["a", "--output", "x"], "--output needs --input"),
        (["--input", "absent.jsonl"], "Cannot read absent.jsonl"),
    ],
)
def test_bad_input_is_one_message_before_anything_loads(run, arguments, message):
    result = run("generate", *arguments)
    assert (result.code, result.out, result.loads) == (1, "", [])
    assert message in result.err
    assert result.err.startswith("Error: ") and result.err.count("\n") == 1


def test_an_unexpected_error_has_no_traceback_unless_asked(run, monkeypatch):
    monkeypatch.setattr(startup, "create_mesh", lambda sizes: 1 / 0)
    assert run("generate", "a").err.startswith("Error: ZeroDivisionError: division by zero")
    monkeypatch.setenv("SPECJAX_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        cli.main(["generate", "a"])


def test_jaxs_cache_is_only_for_many_hosts_whose_user_has_no_place(run, monkeypatch, tmp_path):
    updates = {}
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *place: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run("generate", "a", "--distributed")
    monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", None)
    run("generate", "a")
    assert not updates
    run("generate", "a", "--distributed")
    assert updates["jax_compilation_cache_dir"] == str(tmp_path / "specjax/jax")


def test_joins_other_hosts(run, monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *place: calls.append(place))
    run("generate", "a", "--distributed")
    run("generate", "a", "--coordinator", "host:1", "--num-processes", 2, "--process-id", 0)
    assert calls == [(None, None, None), ("host:1", 2, 0)]


@pytest.mark.parametrize("command", [[], ["generate"], ["bench"], ["train"]])
def test_help_has_an_example(run, command):
    result = run(*command, "--help")
    assert result.code == 0
    assert re.search(r"Examples?:\n +specjax ", result.out)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "specjax", "generate", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"\| +(jax|numpy|rich)\b", imports)


def test_train_reads_its_config_and_passes_the_mesh(run, monkeypatch, tmp_path):
    from specjax import training

    calls = []
    monkeypatch.setattr(training, "train", lambda config, mesh: calls.append((config, mesh)))
    (tmp_path / "rows.jsonl").write_text('"Hi"')
    config = tmp_path / "drafter.yaml"
    config.write_text("target: t\ndrafter: {kind: eagle3}\ndata: [rows.jsonl]\noutput: out\n")
    assert "the key 'steps' is missing" in run("train", config).err
    config.write_text(config.read_text() + "steps: 5\n")
    assert run("train", config, "--mesh", "data=2").code == 0
    [(settings, mesh)] = calls
    assert (settings.steps, dict(mesh.shape)) == (5, {"data": 2})


def test_chat_takes_a_templates_options_as_transformers_does(engine):
    prefilled = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "w"}]
    assert engine.chat([prefilled], continue_final_message=True)[0].text == "xyz"
    assert engine.chat([prefilled], chat_template="{{ 'x' }}")[0].text == "yz"
    with pytest.raises(ValueError, match="tools needs a conversation"):
        engine.generate("a", tools=[{}])


def test_requests_share_one_copy_of_a_bias(engine):
    bias = {"logit_bias": dict.fromkeys(range(200), 0.5)}
    first, second = engine._requests.make([[1], [2, 3]], None, bias)
    assert first.sampling.bias_values is second.sampling.bias_values
    assert first.sampling.key.tolist() != second.sampling.key.tolist()
