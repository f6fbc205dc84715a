"""What a chat template is given, for each form that a conversation comes in."""

import json

import pydantic
import pytest

from benchmarks.chat_templates import tokenizer_for
from specjax.prompts import Row, read_messages
from specjax.training.rows import RowEncoder

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
FUNCTION = {"name": "clock", "arguments": {"zone": "UTC"}}
AS_TEXT = FUNCTION | {"arguments": '{"zone": "UTC"}'}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": FUNCTION}],
}
PARTS = [{"type": "text", "text": "a"}, "b"]
PLAIN = (
    "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %};"
    "{% if m.role == 'tool' and 'tool_calls' not in messages[loop.index0 - 1] %}"
    "{{ raise_exception('a result without a call') }}{% endif %}{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)


class ClientMessage(pydantic.BaseModel):
    role: str = "assistant"
    content: str = "Yo"
    tool_calls: list | None = None


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ({"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}, USER),
        ({"from": "Human", "value": "Hi", "weight": float("nan")}, USER),
        (ANSWER | {"tool_calls": None}, ANSWER),
        (ANSWER | {"tool_calls": []}, ANSWER),
        (ClientMessage(), ANSWER),
        (USER | {"from": "human", "function_call": {"name": None, "arguments": None}}, USER),
        ({"role": "assistant", "content": "", "refusal": "Yo"}, ANSWER),
        ({"role": "assistant", "content": None, "refusal": "Yo"}, ANSWER),
        ({"role": "assistant", "content": None, "tool_calls": [{"function": AS_TEXT}]}, CALL),
        ({"from": "gpt", "value": "", "tool_calls": json.dumps([FUNCTION])}, CALL),
        ({"from": "function_call", "value": json.dumps(FUNCTION)}, CALL),
        ({"role": "assistant", "function_call": AS_TEXT}, CALL),
        (ANSWER | {"reasoning": "Hm"}, ANSWER | {"reasoning": "Hm", "reasoning_content": "Hm"}),
        (
            {"role": "function", "name": "f", "content": {"a": 1}},
            {"role": "tool", "name": "f", "content": {"a": 1}},
        ),
        ({"role": "Narrator", "content": "Hi"}, {"role": "Narrator", "content": "Hi"}),
    ],
)
def test_forms_of_a_message(given, read):
    assert read_messages([given]) == [read] == read_messages([read])


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "only text"),
        (USER | {"images": ["a.png"]}, "has `images`"),
        (USER | {"value": "other"}, "both `content` and `value`"),
        ({"role": "assistant", "function_call": FUNCTION | {"arguments": "{"}}, "a JSON object"),
        ({"role": "user"}, "it must be like"),
    ],
)
def test_a_message_that_cannot_be_read_is_named(given, problem):
    with pytest.raises(ValueError, match=f"message 1 .*{problem}"):
        read_messages([USER, given])


@pytest.mark.parametrize(
    ("template", "messages", "options", "text"),
    [
        (PLAIN, [USER | {"content": PARTS}], {}, "[user]a\nb;[assistant]"),
        (PLAIN, [USER, ANSWER], {"continue_final_message": True}, "[user]Hi;[assistant]Yo"),
        (PLAIN, [USER], {"tools": '[{"a": 1}]'}, '[{"a": 1}][user]Hi;[assistant]'),
        (PLAIN, [USER], {"chat_template": "{{ messages[0].content }}!"}, "Hi!"),
        (PLAIN, [USER, USER | {"role": "developer"}], {}, "[system]Hi;[user]Hi;[assistant]"),
        ("{% for p in messages[0].content %}<{{ p.text }}>{% endfor %}", [USER], {}, "<Hi>"),
        ("{{ '' + messages[0].tool_calls[0].function.arguments }}", [CALL], {}, '{"zone": "UTC"}'),
    ],
)
def test_the_rendered_text(template, messages, options, text):
    assert tokenizer_for(template).render_chat(messages, **options) == text


def test_calls_are_supervised_and_their_results_are_not():
    turns = [
        {"from": "human", "value": "Hi"},
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"from": "observation", "value": "noon"},
        {"from": "gpt", "value": "Noon."},
        USER,
        ANSWER | {"weight": 0},
    ]
    tokenizer = tokenizer_for(PLAIN)
    row = Row({"conversations": turns, "tools": '[{"a": 1}]'}, "here")
    (ids, mask), _ = RowEncoder(tokenizer, 256, {}).encode(row)
    assert tokenizer.decode(ids).startswith('[{"a": 1}][user]')
    assert tokenizer.decode(ids[mask]) == '{"zone": "UTC"};Noon.;'


def test_a_template_without_tool_calls_gets_a_written_one_and_teaches_no_empty_answer():
    tokenizer = tokenizer_for("{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}")
    written = {"from": "function_call", "value": json.dumps(FUNCTION)}
    row = Row({"messages": [USER, written, USER, CALL, USER, ANSWER]}, "here")
    (ids, mask), _ = RowEncoder(tokenizer, 256, {}).encode(row)
    assert tokenizer.decode(ids[mask]) == f"{written['value']};Yo;"
