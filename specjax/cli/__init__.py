"""The `specjax` command. JAX is imported only once a command runs, so that `--help` is quick."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from specjax.cli.options import (
    DeviceOptions,
    LoadOptions,
    PromptOptions,
    SamplingOptions,
    flag,
    option,
    with_option_groups,
)
from specjax.display import printable

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"specjax {metadata.version('specjax')}")
        raise typer.Exit


@app.callback()
def specjax(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Speculative decoding for JAX: faster generation with unchanged output.

    \b
    Example:
      specjax generate "Why is the sky blue?"
    """


@app.command()
@with_option_groups
def generate(
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt. Without it, all of standard input.")
    ] = None,
    input_file: Annotated[
        str | None, option("A JSON Lines file of prompts, or - to pipe one in.", "FILE", "--input")
    ] = None,
    output: Annotated[
        str | None, option("Write the answers to --input here. The same command resumes.", "FILE")
    ] = None,
    as_json: Annotated[bool, flag("--json", "Print one JSON object for each answer.")] = False,
    keep_going: Annotated[
        bool, flag("--keep-going", "Answer a bad row of --input with an error record.")
    ] = False,
    color: Annotated[bool, flag("--color", "Show accepted drafts in green.")] = False,
    *,
    prompting: PromptOptions,
    sampling: SamplingOptions,
    loading: LoadOptions,
    devices: DeviceOptions,
) -> None:
    """Answer one prompt, or a file of them.

    Text goes to standard output, and all else to standard error.

    \b
    Examples:
      specjax generate "Why is the sky blue?" --max-new-tokens 128 --color
      specjax generate --input prompts.jsonl --output answers.jsonl
    """
    if input_file is not None and prompt is not None:
        raise ValueError("Give a prompt or --input, not both.")
    if input_file is None and output is not None:
        raise ValueError("--output needs --input. To save one answer, redirect it with >.")
    if input_file is None and keep_going:
        raise ValueError("--keep-going needs --input.")
    is_text = input_file is None and not as_json
    if is_text and (sampling.logprobs is not None or sampling.prompt_logprobs):
        raise ValueError("Log-probabilities are not part of the text; add --json.")

    from specjax.cli import answer, job, startup

    session = startup.Session(loading, devices, prompting, sampling)
    if input_file is None:
        answer.answer(session, prompt, as_json=as_json, color=color)
    else:
        job.run(session, input_file, output, keep_going=keep_going)


@app.command()
@with_option_groups
def bench(
    files: Annotated[list[str], typer.Argument(help="JSON Lines files of prompts.")],
    per_task: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Use N evenly spaced prompts per task.")
    ] = None,
    as_json: Annotated[bool, flag("--json", "Print one JSON object for each task.")] = False,
    plot: Annotated[str | None, option("Also draw the speed-ups to this image.", "FILE")] = None,
    *,
    prompting: PromptOptions,
    sampling: SamplingOptions,
    loading: LoadOptions,
    devices: DeviceOptions,
) -> None:
    """Measure the speed-up over plain decoding, by task.

    \b
    Example:
      specjax bench spec_bench.jsonl --per-task 4 --max-new-tokens 128
    """
    from specjax.cli import measure, startup

    session = startup.Session(loading, devices, prompting, sampling)
    measure.measure(session, files, per_task=per_task, as_json=as_json, plot=plot)


@app.command()
@with_option_groups
def train(
    config: Annotated[str, typer.Argument(help="A YAML file.")], *, devices: DeviceOptions
) -> None:
    """Train a drafter. The same command resumes.

    \b
    Example:
      specjax train drafter.yaml

    \b
    where drafter.yaml holds:
      target: HuggingFaceTB/SmolLM2-135M-Instruct
      drafter: {kind: eagle3}
      data: [prompts.jsonl]
      steps: 2000
      output: my-drafter
    """
    from specjax import training
    from specjax.cli import startup

    settings = training.read_config(config)
    startup.keep_compiled_programs()
    mesh = startup.start_jax(devices, distributed=settings.distributed)
    training.train(settings, mesh=mesh if devices.mesh else None)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. A failure becomes one message and a non-zero exit status."""
    gc.set_threshold(100_000)  # Importing and tracing make many objects and little garbage.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(arguments, prog_name="specjax")
    except Exception as error:
        if os.environ.get("SPECJAX_TRACEBACK"):
            raise
        message = str(error)
        if not isinstance(error, ValueError | FloatingPointError | OSError | ImportError):
            message = f"{type(error).__name__}: {message} (SPECJAX_TRACEBACK=1 shows where.)"
        print(f"Error: {printable(message)}", file=sys.stderr)
        sys.exit(1)
