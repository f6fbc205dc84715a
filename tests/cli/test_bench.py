import dataclasses

import pytest

import specjax
from specjax.decoding import Engine, Stats
from tests.cli.conftest import records, write_rows

ROWS = [
    {"category": "alphabet", "turns": ["a"]},
    {"category": "<b>two turns", "turns": ["!", "v"]},
    {"category": "alphabet", "turns": ["q"]},
]


def test_prints_a_table_by_task(run, tmp_path):
    file = write_rows(tmp_path / "prompts.jsonl", ROWS)
    result = run("bench", file, "--raw", "--max-new-tokens", 9, "--plot", "plot.png")
    table = [[cell.strip() for cell in line.split("|")[1:5]] for line in result.out.splitlines()]
    assert table[0] == ["Task", "Answers", "Same", "Tokens/step"]
    assert table[2] == ["alphabet", "2", "2", "4.00"]
    assert [line[:3] for line in table[3:]] == [["<b>two turns", "2", "2"], ["overall", "4", "4"]]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    lines = records(run("bench", file, "--json", "--per-task", 1).out)
    assert [line["answers"] for line in lines] == [1, 2, 3]
    assert not run("bench", file, "--plot", "absent/plot.png").loads


def test_counts_every_turn_from_a_blank_engine_and_no_compilation(engine, monkeypatch):
    events, completions, reset = [], Engine.completions, Engine.reset

    def timed(self, prompts, **options):
        for index, answer in completions(self, prompts, **options):
            events.append((self is engine, bytes(answer.prompt_token_ids)))
            stats = Stats(answer.stats.accepted_lengths, 99, 1, 1 if self is engine else 3)
            yield index, dataclasses.replace(answer, stats=stats)

    monkeypatch.setattr(Engine, "completions", timed)
    monkeypatch.setattr(Engine, "reset", lambda self: (events.append("reset"), reset(self)))
    result = specjax.bench(engine, [{"turns": ["A", "B"]}])
    overall = result["overall"]
    assert (overall.tokens_per_second, overall.speedup) == (10, pytest.approx(3))
    assert overall.speedup_with_prefill == pytest.approx(2)

    turns = [b"user: A\n>", "user: A\nassistant: HI 日🙂\nuser: B\n>".encode()]
    for drafting, (warm_up, *rest) in ((True, events[:5]), (False, events[5:])):
        assert warm_up[1] not in turns
        assert rest == ["reset", *((drafting, turn) for turn in turns), "reset"]


def test_takes_settings_for_each_prompt(engine):
    params = [specjax.SamplingParams(max_new_tokens=limit) for limit in (1, 9)]
    result = specjax.bench(engine, {"short": "a", "long": "a"}, params=params, raw=True)
    assert [result[task].tokens_per_step for task in ("short", "long")] == [0, 4]


def test_every_turn_fits_a_short_context(engine):
    result = specjax.bench(engine, [{"turns": ["a", "b"]}], ignore_eos=True, raw=True)
    assert result["overall"].answers == 2


def test_takes_prompts_in_every_form(engine):
    chat = [{"role": "user", "content": "Hi"}]
    result = specjax.bench(engine, {"<i>": ["a", [120], chat], "lone": chat, "text": "x"})
    assert [task.answers for task in result.values()] == [3, 1, 1, 5]
    assert "&lt;i&gt;" in result._repr_html_() and "<i>" not in result._repr_html_()


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "prompts is empty"),
        (["a", "b" * 999], {}, r"prompts\[1\]: it is too long"),
        ("absent.jsonl", {}, "Cannot read absent.jsonl"),
        (["a"], {"n": 2}, "n is 2"),
        (["a"], {"top_q": 2}, "Unknown sampling setting"),
    ],
)
def test_refuses_bad_input(engine, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        specjax.bench(engine, prompts, **options)
