"""The groups of options that commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def option(help: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar)


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


@dataclass(frozen=True)
class PromptOptions:
    raw: Annotated[bool, flag("--raw", "Do not put text through the chat template.")] = False
    system: Annotated[str | None, option("A system message for prompts without one.", "TEXT")] = (
        None
    )
    chat_template_kwargs: Annotated[
        str | None, option("""Template variables: '{"enable_thinking": false}'.""", "JSON")
    ] = None


@dataclass(frozen=True)
class SamplingOptions:
    """The fields of `SamplingParams`. `None` is an option that was not given."""

    max_new_tokens: Annotated[int | None, option("The most tokens of an answer.", "N")] = None
    min_new_tokens: Annotated[int | None, option("Do not stop before this many.", "N")] = None
    temperature: Annotated[float | None, option("0 is greedy. Default: the model's.", "X")] = None
    top_k: Annotated[int | None, option("Keep the N likeliest tokens; 0 keeps all.", "N")] = None
    top_p: Annotated[float | None, option("Keep this much probability; 1 keeps all.", "X")] = None
    min_p: Annotated[float | None, option("Drop tokens below this share of the best.", "X")] = None
    repetition_penalty: Annotated[float | None, option("Above 1, curbs repeats.", "X")] = None
    presence_penalty: Annotated[float | None, option("Taken off each token used.", "X")] = None
    frequency_penalty: Annotated[float | None, option("Taken off for each use.", "X")] = None
    logit_bias: Annotated[
        list[str] | None, option("Add X to a token's logit; -inf bans it. Repeatable.", "ID=X")
    ] = None
    seed: Annotated[int | None, option("Gives the same tokens under any drafter.", "N")] = None
    n: Annotated[int | None, option("Samples of each prompt.", "N", "-n", "--n")] = None
    stop: Annotated[list[str] | None, option("End before this text. Repeatable.", "TEXT")] = None
    stop_token_ids: Annotated[
        list[int] | None, option("End at this token. Repeatable.", "ID", "--stop-token-ids")
    ] = None
    ignore_eos: Annotated[bool, flag("--ignore-eos", "Go on past the model's end tokens.")] = False
    logprobs: Annotated[int | None, option("Report logprobs and N alternatives.", "N")] = None
    logprobs_mode: Annotated[str | None, option("raw (the default) or processed.", "MODE")] = None
    prompt_logprobs: Annotated[bool, flag("--prompt-logprobs", "Report the prompt's too.")] = False
    skip_special_tokens: Annotated[
        bool, flag("--skip-special-tokens/--no-skip-special-tokens", "Leave them out of the text.")
    ] = True


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load`, and the shape arguments of `load_drafter`."""

    model: Annotated[str, option("A hub name, name@revision or a folder.", "NAME")] = DEFAULT_MODEL
    revision: Annotated[str | None, option("A branch, tag or commit on the hub.", "NAME")] = None
    drafter: Annotated[
        list[str] | None,
        option(
            "auto (the default), lookup, mtp, none, a hub name or a folder. Repeat to mix.", "NAME"
        ),
    ] = None
    draft_tokens: Annotated[int | None, option("Drafts per step. Default: adaptive.", "N")] = None
    draft_depth: Annotated[int | None, option("The most drafts on one path.", "N")] = None
    draft_top_k: Annotated[int | None, option("The most children of a draft.", "N")] = None
    verifier: Annotated[str | None, option("Force rejection, block or gumbel.", "RULE")] = None
    dtype: Annotated[str | None, option("bfloat16, float16 or float32.", "TYPE")] = None
    quantize: Annotated[str | None, option("int8 rounds the target's weights.", "TYPE")] = None
    generation_config: Annotated[
        str | None, option("Changes to the model's generation_config.json.", "JSON")
    ] = None
    max_length: Annotated[int | None, option("The most tokens of prompt and answer.", "N")] = None
    batch_size: Annotated[int | None, option("The most requests that run at once.", "N")] = None
    cache_bytes: Annotated[float | None, option("Memory for the caches, such as 8e9.", "N")] = None
    attention: Annotated[
        str | None, option("Force xla, cpu, pallas_gpu or pallas_tpu.", "KERNEL")
    ] = None
    random_weights: Annotated[bool, flag("--random-weights", "Use the configs alone.")] = False


@dataclass(frozen=True)
class DeviceOptions:
    mesh: Annotated[str | None, option("Device axes, such as data=2,model=4.", "AXES")] = None
    distributed: Annotated[
        bool, flag("--distributed", "Join the other hosts of a TPU slice, Slurm or MPI job.")
    ] = False
    coordinator: Annotated[
        str | None, option("Elsewhere, join them at the address of process 0.", "HOST:PORT")
    ] = None
    num_processes: Annotated[int | None, option("With --coordinator: how many.", "N")] = None
    process_id: Annotated[int | None, option("With --coordinator: this one, from 0.", "N")] = None


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer a command's dataclass parameters as one option for each of their fields."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})
        command(**values)

    flat = [
        each for name, own in parameters.items() for each in fields.get(name, {0: own}).values()
    ]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run
