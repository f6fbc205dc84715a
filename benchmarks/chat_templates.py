"""Holds the reader of messages against transformers, on a folder of published chat templates.

python -m benchmarks.chat_templates FOLDER --peer-python PYTHON_WITH_TRANSFORMERS

specjax gets each conversation as OpenAI's API writes it, and transformers as its own docs do.
"""

import argparse
import json
import subprocess
from collections import Counter
from pathlib import Path
from typing import Any

import tokenizers

from benchmarks.workload import print_header, print_row
from specjax.checkpoints import Tokenizer
from specjax.training.chat import chat_document

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
ZONE = {"type": "object", "properties": {"zone": {"type": "string", "description": "A zone."}}}
TOOL = {"name": "clock", "description": "The time.", "parameters": ZONE | {"required": ["zone"]}}
TOOLS = [{"type": "function", "function": TOOL}]
PEER = """
import json, sys
from transformers.utils.chat_template_utils import render_jinja_template
def render(template, messages, options):
    try:
        return render_jinja_template([messages], chat_template=template, **options)[0][0]
    except Exception:
        return None
print(json.dumps([render(*case) for case in json.load(sys.stdin)]))
"""


def conversations(openai: bool) -> dict[str, tuple[list[dict[str, Any]], dict[str, Any]]]:
    def say(role: str, text: str, **more: Any) -> dict[str, Any]:
        if openai:
            more = {"tool_calls": None, "refusal": None} | more
        return {
            "role": role,
            "content": [{"type": "text", "text": text}] if openai else text,
            **more,
        }

    arguments = {"zone": "UTC"}
    function = {"name": "clock", "arguments": json.dumps(arguments) if openai else arguments}
    call = say(
        "assistant", "", tool_calls=[{"id": "abc123xyz", "type": "function", "function": function}]
    )
    call |= {"content": None} if openai else {}
    result = say("tool", "RESULT", tool_call_id="abc123xyz", name="clock")
    thought = {"reasoning_content": "Hm."} | ({} if openai else {"reasoning": "Hm."})
    asked, answer, again = say("user", "QUESTION"), say("assistant", "ANSWER"), say("user", "AGAIN")
    opens = {"add_generation_prompt": True}
    return {
        "A system message": ([say("system", "Be brief."), asked, answer, again], opens),
        "Tools": ([asked, call, result, answer, again], opens | {"tools": TOOLS}),
        "Reasoning": ([asked, answer | thought, again], opens | {"enable_thinking": True}),
        "A prefilled answer": (
            [asked, say("assistant", "It is ")],
            {"continue_final_message": True},
        ),
    }


def tokenizer_for(template: str) -> Tokenizer:
    """A token for each byte."""
    letters = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(letters, range(256))), []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(backend, SPECIAL, {"default": template})


def check(template: str, messages: list[Any], options: dict[str, Any], expected: str) -> str | None:
    """What is wrong, if anything."""
    tokenizer = tokenizer_for(template)
    try:
        if (text := tokenizer.render_chat(messages, **options)) != expected:
            return "differs"
        if "continue_final_message" in options:
            return None
        ids, mask = chat_document(tokenizer, messages, options)
    except ValueError as error:
        return str(error)
    supervised = tokenizer.decode(ids[mask])
    wanted = ["ANSWER"] * ("ANSWER" in text) + ["UTC"] * ("UTC" in text.partition("QUESTION")[2])
    is_right = all(word in supervised for word in wanted)
    is_right &= not any(word in supervised for word in ("QUESTION", "RESULT", "AGAIN"))
    return None if is_right else f"supervises {supervised!r:.200}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds .jinja files")
    parser.add_argument("--peer-python", required=True)
    args = parser.parse_args()
    templates = {path.stem: path.read_text() for path in sorted(args.folder.glob("*.jinja"))}
    theirs, ours = conversations(openai=False), conversations(openai=True)
    pairs = [(name, case) for name in templates for case in theirs]
    job = json.dumps([(templates[n], theirs[c][0], SPECIAL | theirs[c][1]) for n, c in pairs])
    texts = subprocess.check_output([args.peer_python, "-c", PEER], input=job, text=True)
    rendered, right = Counter[str](), Counter[str]()
    for (name, case), expected in zip(pairs, json.loads(texts)):
        if expected is not None:
            rendered[case] += 1
            right[case] += not (problem := check(templates[name], *ours[case], expected))
            if problem:
                print(f"{name}, {case}: {problem}")
    print_header(f"{len(templates)} templates", ["Case", "transformers renders", "Right"])
    for case in theirs:
        print_row(case, rendered[case], right[case])


if __name__ == "__main__":
    main()
