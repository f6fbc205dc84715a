import pytest

from specjax.training.config import read_config
from specjax.training.config_file import MAX_CONFIG_BYTES

FIVE_KEYS = "target: org/model\ndrafter: {kind: eagle3}\ndata: [a.jsonl]\nsteps: 10\noutput: out\n"


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "run.yaml"
    path.write_bytes(text.encode(encoding))
    return read_config(path)


def test_five_keys_suffice(tmp_path):
    config = read(tmp_path, FIVE_KEYS)
    assert (config.target, config.drafter.kind, config.steps) == ("org/model", "eagle3", 10)
    assert [(str(file.path), file.weight) for file in config.data] == [("a.jsonl", 1.0)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(tmp_path, encoding):
    assert read(tmp_path, FIVE_KEYS.replace("\n", "\r\n"), encoding) == read(tmp_path, FIVE_KEYS)


def test_exponents_are_numbers_everywhere(tmp_path):
    extra = "optimizer: {learning_rate: 3e-4}\ngeneration: {min_p: 5E-2}\n"
    config = read(tmp_path, FIVE_KEYS.replace("10", "2e3") + extra)
    assert (config.steps, config.optimizer.learning_rate) == (2000, 3e-4)
    assert config.generation == {"min_p": 0.05}


def test_numbers_and_dates_are_read_as_meant(tmp_path):
    extra = "optimizer: {clip: 1.000}\nchat_template_kwargs: {today: 2024-07-26, time: 10:30}\n"
    config = read(tmp_path, FIVE_KEYS.replace("10", "0100") + extra + "seed: 1_000\ngeneration:")
    assert (config.steps, config.seed, config.optimizer.clip) == (100, 1000, 1)
    assert config.chat_template_kwargs == {"today": "2024-07-26", "time": "10:30"}


def test_short_forms(tmp_path):
    text = FIVE_KEYS.replace("{kind: eagle3}", "dflash").replace("[a.jsonl]", "a.jsonl")
    config = read(tmp_path, text + "loss: tv\noptimizer: adamw\n")
    assert (config.drafter.kind, config.optimizer.name) == ("dflash", "adamw")
    assert (config.loss.terms, len(config.data)) == ({"tv": 1.0}, 1)


def test_inputs_are_found_beside_the_config_and_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    (tmp_path / "a.jsonl").touch()
    (tmp_path / "org/model").mkdir(parents=True)
    config = read(tmp_path, FIVE_KEYS.replace("a.jsonl", "a.jsonl, ~/b").replace(": out", ": ~/c"))
    assert config.target == str(tmp_path / "org/model")
    assert [str(file.path) for file in config.data] == [f"{tmp_path}/a.jsonl", "/home/someone/b"]
    assert str(config.output) == "/home/someone/c"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FIVE_KEYS.replace("steps", "stesp"), "'stesp'; did you mean 'steps'"),
        (FIVE_KEYS + "optimizer: {learning_rat: 1}", "optimizer: .*did you mean 'learning_rate'"),
        (FIVE_KEYS + "learning_rate: 1", "did you mean 'optimizer.learning_rate'"),
        (FIVE_KEYS.replace("steps: 10\n", ""), "'steps' is missing"),
        (FIVE_KEYS.replace("10", "0"), "steps: .*greater than 0, found 0"),
        (FIVE_KEYS.replace("10", "yes"), "steps: expected a number"),
        (FIVE_KEYS.replace("10", "20.000"), "steps: 20.000 is ambiguous"),
        (FIVE_KEYS.replace("10", "'20.000'"), "steps: 20.000 is ambiguous"),
        (FIVE_KEYS.replace("10", "20:00"), "steps: .*valid integer"),
        (FIVE_KEYS + "sequence_length: 16.000", "sequence_length: 16.000 is ambiguous"),
        (FIVE_KEYS + "mesh: {data: yes}", "mesh.data: expected a number"),
        (FIVE_KEYS + "generation: {max_new_tokens: 2,048}", "'048' has no value"),
        (FIVE_KEYS + "chat_template_kwargs: {enable_thinking:false}", "with the space"),
        (FIVE_KEYS + "chat_template_kwargs: {enable_thinking: 'false'}", "write the bare word"),
        (FIVE_KEYS + "chat_template_kwargs: {a: 1,\xa0b: no}", "invisible character"),
        (FIVE_KEYS.replace(": ", ":\xa0", 1), r"[\s\S]*no-break spaces"),
        (FIVE_KEYS.replace("eagle3", "eagle"), "kind is 'eagle'; use one of eagle3"),
        (FIVE_KEYS.replace("kind: eagle3", "depth: 3"), "needs `kind`"),
        (FIVE_KEYS.replace("a.jsonl", ""), "at least one"),
        (FIVE_KEYS + "optimizer: {learning_rate: .nan}", "finite"),
        (FIVE_KEYS + "loss: {slot_weights: dpace}", "needs `terms: ce`"),
        (FIVE_KEYS + "steps: 20", "'steps' is given twice"),
        (FIVE_KEYS + "\tseed: 1", "not valid YAML"),
        ("", "expected the keys target"),
        pytest.param("#" * (MAX_CONFIG_BYTES + 1), "a config may have", id="huge"),
    ],
)
def test_refusals_name_the_file_and_the_fault(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"run\.yaml.*{message}"):
        read(tmp_path, text)


def test_missing_file(tmp_path):
    with pytest.raises(ValueError, match=r"cannot read the config .*absent\.yaml"):
        read_config(tmp_path / "absent.yaml")
