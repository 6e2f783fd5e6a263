"""Flags that several verbs share. Each is a Python argument's name, with hyphens."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Model = Annotated[str, Argument(help="A hub id, a Hugging Face folder, a converted checkpoint, a run or an adapter.")]
Revision = Annotated[str | None, Option(help="Branch, tag or commit of a hub id, or the step of a run.")]
Base = Annotated[str | None, Option(help="For adapters: the model that they apply to, if not their own.")]
Window = Annotated[int | None, Option(help="Keys that a local query sees. Overrides the checkpoint.")]
Quantize = Annotated[
    str | None, Option(help="fp8 or w8a8, for 8-bit weights and matmuls, or int8 or int4 for the weights alone.")
]
AsJson = Annotated[bool, Option("--json", help="Print the results and figures as JSON.")]


def _hosts(text: str) -> Any:
    return Option(help=text, rich_help_panel="Several hosts (detected on Cloud TPU, Slurm and mpirun)")


def _sampling(text: str) -> Any:
    return Option(help=text, rich_help_panel="Sampling (defaults come from the checkpoint)")


LOADING = {
    "dtype": Annotated[str | None, Option(help="bfloat16 or float32.")],
    "quantize": Quantize,
    "kv_dtype": Annotated[str | None, Option(help="int8 halves the cache.")],
    "mesh": Annotated[str | None, Option(help="Such as dp=2,tp=4. By default, the best over all devices.")],
    "max_length": Annotated[int | None, Option(help="Most tokens in a prompt plus its reply.")],
    "max_batch_size": Annotated[int | None, Option(help="Most prompts at once. By default, memory decides.")],
    "cache_gib": Annotated[float | None, Option(help="The KV cache on each device. By default, what is free.")],
    "revision": Revision,
    "base": Base,
    "window": Window,
    "unstacked": Annotated[bool | None, Option("--unstacked/--stacked", help="Do not scan. On for GPUs and TPU7+.")],
}
DRAFTING = {
    "draft": Annotated[str | None, Option(help="Speculate: a smaller model, or `lookup` to copy from the prompt.")],
    "draft_tokens": Annotated[int | None, Option(help="How many to guess in a step. By default 4, or 7 by lookup.")],
}
SEEING = {"image_tokens": Annotated[int | None, Option(help="Most for an image: 70, 140, 280, 560 or 1120.")]}
Images = Annotated[list[Path] | None, Option("--image", help="An image to show the model. May be repeated.")]
Videos = Annotated[list[Path] | None, Option("--video", help="A video to show the model. May be repeated.")]
TemplateKwargs = Annotated[str | None, Option(help='JSON for the chat template, such as {"enable_thinking": true}.')]
PREFIXES = {
    "prefix_cache_gib": Annotated[
        float | None, Option(help="More cache for earlier prompts, on each device. 0 switches their reuse off.")
    ]
}
HOSTS = {
    "coordinator": Annotated[str | None, _hosts("Process 0's address and a free port, like 10.0.0.1:1234.")],
    "num_processes": Annotated[int | None, _hosts("1 runs alone, even in a cluster.")],
    "process_id": Annotated[int | None, _hosts("This one's, from 0.")],
    "host_timeout": Annotated[int | None, _hosts("Seconds until a missing or lost host ends the rest. Default 120.")],
}
SAMPLING = {
    "max_new_tokens": Annotated[int | None, _sampling("Most tokens in a reply.")],
    "min_new_tokens": Annotated[int | None, _sampling("No stop id or stop string ends a reply before so many tokens.")],
    "temperature": Annotated[float | None, _sampling("0 is greedy.")],
    "top_k": Annotated[int | None, _sampling("Keep the k likeliest tokens. 0 is off.")],
    "top_p": Annotated[float | None, _sampling("Keep the likeliest tokens that reach this probability.")],
    "min_p": Annotated[float | None, _sampling("Drop tokens under this share of the likeliest one's probability.")],
    "repetition_penalty": Annotated[float | None, _sampling("Above 1 discourages tokens already seen.")],
    "presence_penalty": Annotated[float | None, _sampling("Taken from the logit of each token that the reply has.")],
    "frequency_penalty": Annotated[float | None, _sampling("Taken from it once for each time that the reply has it.")],
    "logit_bias": Annotated[str | None, _sampling('Added to logits, by token id. JSON such as {"42": -100}.')],
    "seed": Annotated[int | None, _sampling("Makes sampling repeatable.")],
    "stop": Annotated[list[str] | None, _sampling("Stop at this text. May be repeated.")],
    "ignore_eos": Annotated[bool | None, _sampling("Run past the checkpoint's stop ids.")],
    "skip_special_tokens": Annotated[bool | None, _sampling("Leave special tokens out of the text.")],
    "stop_token_ids": Annotated[list[str] | None, _sampling("Stop at these ids too, like 13,42. May be repeated.")],
    "num_beams": Annotated[int | None, _sampling("Search for the likeliest reply with this many beams.")],
    "length_penalty": Annotated[float | None, _sampling("A beam's score is divided by its length to this power.")],
    "json_schema": Annotated[str | None, _sampling("The reply must fit this schema: JSON, or a file of it.")],
    "regex": Annotated[str | None, _sampling("The whole reply must match this regular expression.")],
}
BATCHING = {
    "logprobs": Annotated[int | None, _sampling("Add log-probabilities, and this many others, to --json or --output.")],
    "n": Annotated[int | None, Option("--n", "-n", help="How many replies each prompt gets.")],
    "tools": Annotated[str | None, Option(help="Tools that a chat may call, as OpenAI lists them: JSON, or a file.")],
    "tool_choice": Annotated[str | None, Option(help="auto, none, required, or the name of the tool to call.")],
    "parallel_tool_calls": Annotated[bool | None, Option(help="Whether a reply may have several calls. It may.")],
}


def with_flags(**groups: dict[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Shows each group as flags, and hands the verb those that were given, as a dict under the group's name."""

    def decorate(verb: Callable[..., None]) -> Callable[..., None]:
        @wraps(verb)
        def command(**arguments: Any) -> None:
            for group, flags in groups.items():
                values = {name: arguments.pop(name) for name in flags}
                arguments[group] = {name: value for name, value in values.items() if value is not None}
            verb(**arguments)

        parameters = [p for p in inspect.signature(verb).parameters.values() if p.name not in groups] + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for flags in groups.values()
            for name, annotation in flags.items()
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
