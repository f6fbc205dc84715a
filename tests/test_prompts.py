import json
import re
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.prompts import Row, read_rows, reader
from tests.support import shared_file

ROWS = [{"id": 1, "prompt": "naïve 日本語\u2028🙂"}, {"id": "b", "prompt": "two\nlines"}]
FIRST, SECOND = (json.dumps(row, ensure_ascii=False) for row in ROWS)
USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
SYSTEM = {"role": "system", "content": "Be brief."}


def read(tmp_path, content):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(path))


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (f"{FIRST}\n{SECOND}", [1, 2]),
        (f"\ufeff{FIRST}\r\n{SECOND}\r\n", [1, 2]),
        (f"{FIRST}\r{SECOND}\r", [1, 2]),
        (f"\n  {FIRST}  \n\n \t\n{SECOND}\n\n", [2, 5]),
        (f"\ufeff{FIRST}\n\ufeff{SECOND}\n", [1, 2]),
        (f"[{FIRST}, {SECOND}]", [1, 1]),
        (json.dumps(ROWS, indent=2), [2, 6]),
        ("\n".join(json.dumps(row, indent=2) for row in ROWS), [1, 5]),
    ],
)
def test_every_spelling_gives_the_same_rows(content, lines, tmp_path):
    rows = read(tmp_path, content)
    assert [row.data for row in rows] == ROWS
    assert [row.where for row in rows] == [f"{tmp_path}/rows.jsonl, line {n}" for n in lines]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("[]", "has no rows"),
        (f"{FIRST}\n\n{{'prompt': 1}}", "line 3: not valid JSON"),
        (f"{FIRST}\n{SECOND[:-1]}\n{FIRST}", "line 2: not valid JSON .* of line 3"),
        (f"{FIRST}\n{SECOND[:-4]}", "line 2: not valid JSON"),
        (f"[{FIRST},\n", "never closed"),
        (f"[{FIRST}]\n[{FIRST}]", "line 2: expected one JSON object a line"),
        ('"id","prompt"\n"1","Hi"', "line 1: it looks like CSV"),
        ('"id";"prompt"\n"1";"Hi"', "line 1: it looks like CSV"),
        ('"prompt"\n"Hi"', "line 1: it looks like CSV"),
        ('{"prompt": "a", "prompt": "b"}', "line 1: 'prompt' is given twice"),
        (f"{FIRST}\n7", "line 2: a row must be an object"),
        ('"a"\n"é"'.encode("cp1252"), "line 2: not UTF-8"),
        (FIRST.encode("utf-16"), "line 1: not UTF-8"),
        pytest.param('{"a":' * 200_000, "line 1: too deep", id="deep"),
    ],
)
def test_faults_name_the_file_and_line(content, message, tmp_path):
    with pytest.raises(ValueError, match=f"rows.jsonl.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("indent", ["", "  "])
def test_reading_goes_on_after_each_bad_row(indent, tmp_path):
    lines = [FIRST + ",", "{'a':", "    1", "},", "foo", "[1]", SECOND]
    (tmp_path / "rows").write_text("".join(f"{indent}{line}\n" for line in lines))
    rows = list(read_rows(tmp_path / "rows", keep_faults=True))
    assert [row.where[-1] for row in rows if row.fault] == ["2", "5", "6"]
    assert [row.data for row in rows if not row.fault] == ROWS


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.jsonl").write_text('"Hi"')
    assert [(row.prompt(), row.task) for row in read_rows("~/mine.jsonl")] == [("Hi", "mine")]
    for path in ("~/absent.jsonl", "~"):
        with pytest.raises(ValueError, match=f"Cannot read {path}"):
            list(read_rows(path))


@pytest.mark.parametrize("size", [1001, 50_000])
def test_a_row_over_the_limit_is_refused(size, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ROW_CHARACTERS", 1000)
    assert len(read(tmp_path, f'"{"x" * 998}"\n' * 9)) == 9
    with pytest.raises(ValueError, match="line 2: a row may have 1,000 characters"):
        read(tmp_path, f'"a"\n"{"x" * size}"')


def test_a_large_array_is_never_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ROW_CHARACTERS", 1000)
    path = tmp_path / "large.json"
    path.write_text(json.dumps([{"prompt": "x" * (i % 900 + 1)} for i in range(3000)]))
    tracemalloc.start()
    right = sum(len(row.prompt()) == i % 900 + 1 for i, row in enumerate(read_rows(path)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert right == 3000
    assert peak < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("data", "prompt"),
    [
        ({"prompt": "Hi", "text": "no"}, "Hi"),
        ({"prompt": [1, 2]}, [1, 2]),
        ({"prompt": [USER]}, [USER]),
        ({"messages": [{"role": " User", "content": "Hi"}]}, [USER]),
        ({"question": "Hi", "answer": "no", "messages": None, "prompt": ""}, "Hi"),
        ({"text": "Hi", "system": "Be brief."}, [SYSTEM, USER]),
        ({"turns": ["Hi", "More"]}, "Hi"),
        ({"question": "Who?", "context": ["A.", "B."]}, "Who?\n\nA.\n\nB."),
        ({"prompt": "Hi", "system_prompt": "Be brief.", "messages": float("nan")}, [SYSTEM, USER]),
        ({"custom_id": "a", "body": {"messages": [USER]}}, [USER]),
        ({"instruction": "Hi", "history": [["Hi", "Yo"]]}, [USER, ANSWER, USER]),
        ({"messages": json.dumps([USER])}, [USER]),
        ({"conversations": {"from": ["human"], "value": ["Hi"]}}, [USER]),
        ({"messages": [USER, ANSWER], "continue_final_message": True}, [USER, ANSWER]),
        ({"instruction": "Add", "input": "1 2", "text": "no"}, "Add\n\n1 2"),
        ({"instruction": "Add", "input": " "}, "Add"),
        ({"instruction": "Add", "context": "1 2"}, "Add\n\n1 2"),
        ({"instruction": "Add", "instances": [{"input": "1 2"}]}, "Add\n\n1 2"),
        ({"messages": [SYSTEM, USER, ANSWER], "system": "no"}, [SYSTEM, USER]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}, [USER]),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": ""}]},
            [USER],
        ),
    ],
)
def test_finds_the_prompt(data, prompt):
    assert Row(data, "here").prompt() == prompt


def test_keeps_a_stored_answer_on_request():
    assert Row({"messages": [USER, ANSWER]}, "here").prompt(keep_answer=True) == [USER, ANSWER]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"promt": "Hi"}, "no prompt: found 'promt'; use messages"),
        ({"prompt": ""}, "`prompt` must be text, and not empty"),
        ({"prompt": 3}, "`prompt` must be text"),
        ({"messages": "Hi"}, "`messages`: the conversation is"),
        (
            {"messages": [{"role": "user", "content": [{"image": "a"}]}]},
            "`messages`: message 0 holds",
        ),
        ({"prompt": "Hi", "response_format": {"type": "json_object"}}, "`response_format` is not"),
        ({"prompt": [1], "tools": [{}]}, "token ids have no chat template"),
        ({"url": "/v1/embeddings", "body": {"prompt": "Hi"}}, "`url` is '/v1/embeddings'"),
        ({"messages": [ANSWER]}, "the conversation has only the assistant's"),
        ({"turns": ["Hi", None]}, "`turns` must be a list"),
    ],
)
def test_rows_without_a_usable_prompt(data, message):
    with pytest.raises(ValueError, match=re.escape(f"here: {message}")):
        Row(data, "here").prompt()


def test_every_field_is_used_or_passed_on():
    data = {"id": 1, "messages": [SYSTEM, USER], "system": "unused", "tools": '[{"name": "f"}]'}
    row = Row(data | {"logprobs": True, "top_logprobs": 2, "do_sample": False, "x": 0}, "here")
    assert row.prompt().variables == {"tools": [{"name": "f"}]}
    assert row.sampling() == {"logprobs": 2, "temperature": 0}
    assert row.other_fields() == {"system": "unused", "x": 0}
    cells = Row(
        {"prompt": "Hi", "n": "2", "top_p": "", "stop": "7", "enable_thinking": "False"}, ""
    )
    assert Row({"do_sample": True, "stop": '["x"]'}, "").sampling(0, 0.6) == {
        "temperature": 0.6,
        "stop": ["x"],
    }
    assert cells.sampling() == {"n": 2, "stop": "7"}
    assert cells.prompt().variables == {"enable_thinking": False}
    with pytest.raises(ValueError, match="here: `max_tokens` is a second, different value"):
        Row({"max_new_tokens": 1, "max_tokens": 2}, "here").sampling()


KEYS = """messages prompt turns question context history system tools body custom_id role content
from value tool_calls function name arguments type text user assistant tool n seed"""
NAMES = st.sampled_from(KEYS.split())
JSON = st.recursive(
    st.none() | st.integers(-1, 99) | st.floats() | NAMES | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
)


def use_all_of(row):
    for use in (row.prompt, row.sampling, row.other_fields, row.later_turns, lambda: row.task):
        with suppress(ValueError):
            use()


@settings(max_examples=150)
@given(values=st.lists(JSON, max_size=3), noise=st.binary(max_size=2), at=st.integers(0, 99))
def test_any_file_gives_rows_or_a_value_error(values, noise, at, tmp_path):
    content = "\n".join(map(json.dumps, values)).encode()
    (tmp_path / "rows").write_bytes(content[:at] + noise + content[at:])
    with suppress(ValueError):
        for row in read_rows(tmp_path / "rows", keep_faults=True):
            assert row.where.startswith(str(tmp_path))
            use_all_of(row)


def test_spec_bench_has_six_tasks_of_forty():
    rows = list(read_rows(shared_file("data/spec_bench.jsonl")))
    tasks = [row.task for row in rows]
    assert [tasks.count(task) for task in set(tasks)] == [40] * 6
    assert {row.task for row in rows if row.later_turns()} == {"mt_bench"}
    assert rows[0].id == 81
