"""`jaxllm generate`."""

import json
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from jaxllm.cli.flags import (
    BATCHING,
    DRAFTING,
    HOSTS,
    LOADING,
    PREFIXES,
    SAMPLING,
    SEEING,
    AsJson,
    Images,
    Model,
    TemplateKwargs,
    Videos,
    with_flags,
)
from jaxllm.cli.process import join_hosts, note, show
from jaxllm.cli.prompts import read_prompts, read_sampling
from jaxllm.cli.replies import note_if_cut, print_reply
from jaxllm.errors import JaxLLMError
from jaxllm.requests.options import SamplingOptions
from jaxllm.requests.records import Record, own_options
from jaxllm.text.chats import SHAREGPT_KEYS, read_template_kwargs

if TYPE_CHECKING:
    from jaxllm.engine.engine import Engine
    from jaxllm.engine.groups import SequenceGroup


@with_flags(loading=LOADING | DRAFTING | PREFIXES | SEEING, sampling=SAMPLING | BATCHING, joining=HOSTS)
def generate(
    model: Model,
    prompt: Annotated[str | None, Argument(help="Read from standard input if left out.")] = None,
    *,
    prompt_file: Annotated[Path | None, Option(help="A prompt a line, or JSON, CSV or Parquet records.")] = None,
    output: Annotated[Path | None, Option(help="Write results to this JSONL file, or go on where it ends.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's chat message.")] = False,
    chat_template_kwargs: TemplateKwargs = None,
    token_ids: Annotated[bool, Option("--token-ids", help="Prompts and replies are ids, like 1,42,7.")] = False,
    images: Images = None,
    videos: Videos = None,
    as_json: AsJson = False,
    loading: dict[str, Any],
    sampling: dict[str, Any],
    joining: dict[str, Any],
) -> None:
    """Continue a prompt, or a file of them, then report the speed."""
    # Whatever can be refused without the weights is refused before they load.
    sampling = read_sampling(sampling)
    SamplingOptions().merged(own_options(sampling))
    if "logprobs" in sampling and not (as_json or output):
        raise JaxLLMError("--logprobs needs --json or --output.")
    if chat and token_ids:
        raise JaxLLMError("--chat takes text, so it cannot be used with --token-ids.")
    kwargs = read_template_kwargs(chat_template_kwargs) or None
    from jaxllm.batch.job import Job
    from jaxllm.devices import hosts

    join_hosts(joining)
    records = hosts.from_first(lambda: read_prompts(prompt, prompt_file))
    start = time.perf_counter()
    options = loading | sampling | {"chat_template_kwargs": kwargs, "images": images, "videos": videos}
    with Job(model, records, output, options, chat=chat, token_ids=token_ids, prompt_file=prompt_file) as job:
        if job.done:
            note(f"{output} holds {job.done} of {job.total} results.")
        if job.done == job.total:
            print(json.dumps({"completions": []}) if as_json else output)
            return
        engine = job.start()
        load_seconds, completions = time.perf_counter() - start - engine.statistics.compile_seconds, []
        watch = None if output or as_json else partial(_print_replies, engine, titled=job.total > 1, as_ids=token_ids)
        results = job.results(engine, progress=bool(output), watch=watch)
        for number, (result, group) in enumerate(results, job.done + 1):
            for choice in group.choices:
                note_if_cut(choice, f"Reply {number}" if job.total > 1 else "The reply")
            if as_json and not output:
                completions.append(result)
    _report(engine, load_seconds, completions if as_json else None)


def _print_replies(engine: "Engine", record: Record, group: "SequenceGroup", *, titled: bool, as_ids: bool) -> None:
    if titled:
        note(f"> {record.get('prompt') or _last_message(record)}")
    for number, choice in enumerate(group.choices, 1):
        if len(group.choices) > 1:
            note(f"[{number} of {len(group.choices)}]")
        if as_ids or not engine.builder.tokenizer:
            print(",".join(map(str, engine.wait(choice).token_ids)), flush=True)
        else:
            print_reply(engine.deltas(choice), [])


def _last_message(record: Record) -> Any:
    last = next(record[key] for key in ("messages", *SHAREGPT_KEYS) if record.get(key))[-1]
    return last.get("content") or last.get("value") or ""


def _report(engine: "Engine", load_seconds: float, completions: list[Record] | None) -> None:
    figures = {"load_seconds": load_seconds, **asdict(engine.statistics)}
    for phase in ("prefill", "decode"):
        figures[f"{phase}_tokens_per_second"] = figures[f"{phase}_tokens"] / (figures[f"{phase}_seconds"] or 1)
    if completions is None:
        note((_REPORT + (_GUESSES if figures["guessed_tokens"] else "")).format(**figures))
    else:
        show(json.dumps({"completions": completions, **figures}, ensure_ascii=False))


_REPORT = (
    "load {load_seconds:.1f} s | compile {compile_seconds:.1f} s | "
    "prefill {prefill_tokens} tokens at {prefill_tokens_per_second:.0f}/s | "
    "decode {decode_tokens} tokens at {decode_tokens_per_second:.1f}/s"
)
_GUESSES = " | {accepted_guesses} of {guessed_tokens} guesses right"
