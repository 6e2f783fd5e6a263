"""`jaxllm generate`."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import jaxllm
from jaxllm.cli.flags import (
    DRAFTING,
    HOSTS,
    LOADING,
    SAMPLING,
    SEEING,
    AsJson,
    Images,
    Model,
    TemplateKwargs,
    Videos,
    with_flags,
)
from jaxllm.cli.process import join_hosts, note, note_if_cut, open_model
from jaxllm.cli.prompts import read_media, read_prompts
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.inference.jobs.prompts import Record, encode_prompts, own_options, parse_prompts
from jaxllm.inference.jobs.results import Settings, open_results
from jaxllm.inference.options import DEFAULT_SLOTS, SamplingOptions
from jaxllm.progress import progress_bar
from jaxllm.text.chats import read_template_kwargs

if TYPE_CHECKING:
    from jaxllm.inference.engine import Engine
    from jaxllm.inference.request import Request
    from jaxllm.media.layout import Shown

_LOGPROBS = Annotated[int | None, Option(help="Add log-probabilities, and this many others, to --json or --output.")]
_QUEUED = 4096  # prompts at a time, which bounds the memory that finished ones hold


@with_flags(loading=LOADING | DRAFTING | SEEING, sampling=SAMPLING | {"logprobs": _LOGPROBS}, joining=HOSTS)
def generate(
    model: Model,
    prompt: Annotated[str | None, Argument(help="Read from standard input if left out.")] = None,
    *,
    prompt_file: Annotated[Path | None, Option(help='A prompt a line; in a .jsonl file, {"prompt": ...}.')] = None,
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
    SamplingOptions().updated(sampling)
    if "logprobs" in sampling and not (as_json or output):
        raise JaxLLMError("--logprobs needs --json or --output.")
    if chat and token_ids:
        raise JaxLLMError("--chat takes text, so it cannot be used with --token-ids.")
    common_kwargs = read_template_kwargs(chat_template_kwargs)
    from jaxllm.devices import hosts

    join_hosts(joining)
    records = hosts.from_first(lambda: read_prompts(prompt, prompt_file))
    start = time.perf_counter()
    with ExitStack() as stack:
        with hosts.together():
            for where, record in records.items() if common_kwargs else ():
                with blaming(where):
                    record["chat_template_kwargs"] = common_kwargs | read_template_kwargs(
                        record.get("chat_template_kwargs")
                    )
            given = parse_prompts(records, chat=chat, token_ids=token_ids)
            (source, intake), file = open_model(model, loading), None
            media = read_media(intake, images, videos)
            prompts = encode_prompts(records, given, intake, media)
            for record, shown in zip(records.values(), prompts, strict=True):
                if shown.pictures:  # so that a result is not kept for a file that has since changed
                    record["picture_digests"] = [f"{picture.digest:x}" for _, picture in shown.pictures]
            if output and hosts.is_first():
                settings = Settings(model, source, intake.max_length, chat, token_ids, loading, sampling)
                file = stack.enter_context(open_results(output, records, settings))
        done = hosts.gather(file.done if file else 0)[0]
        if done:
            note(f"{output} holds {done} of {len(records)} results.")
        if done == len(records):
            print(json.dumps({"completions": []}) if as_json else output)
            return
        if len(prompts) - done < DEFAULT_SLOTS:
            loading.setdefault("max_batch_size", len(prompts) - done)
        engine = jaxllm.load(source, **loading)._engine
        load_seconds, completions = time.perf_counter() - start, []
        engine.compile(max(len(shown.ids) for shown in prompts[done:]), len(prompts) - done)

        drawn = bool(output) and hosts.is_first()
        advance = stack.enter_context(progress_bar("Generating", len(records), "prompts", shown=drawn, done=done))
        printing = not (output or as_json)
        started = _started(engine, list(records.values())[done:], prompts[done:], sampling)
        for number, (record, request) in enumerate(started, done + 1):
            if printing:
                _print_reply(engine, record, request, titled=len(records) > 1, as_ids=token_ids)
            result = record | asdict(engine.wait(request))
            note_if_cut(request, f"Reply {number}" if len(records) > 1 else "The reply")
            if file:
                file.append(result)
            elif as_json and not output:
                completions.append(result)
            advance(1)
    _report(engine, load_seconds, completions if as_json else None)


def _started(
    engine: "Engine", records: list[Record], prompts: list["Shown"], sampling: dict[str, Any]
) -> Iterator[tuple[Record, "Request"]]:
    for start in range(0, len(records), _QUEUED):
        part = slice(start, start + _QUEUED)
        requests = engine.intake.prepare(prompts[part], [sampling | own_options(record) for record in records[part]])
        with engine.running(requests):
            yield from zip(records[part], requests, strict=True)


def _print_reply(engine: "Engine", record: Record, request: "Request", *, titled: bool, as_ids: bool) -> None:
    if titled:
        note(f"> {record.get('prompt') or record['messages'][-1]['content']}")
    if as_ids or not engine.intake.tokenizer:
        print(",".join(map(str, engine.wait(request).token_ids)), flush=True)
        return
    for piece in engine.pieces(request):
        print(piece, end="", flush=True)
    print(flush=True)


def _report(engine: "Engine", load_seconds: float, completions: list[Record] | None) -> None:
    figures = {"load_seconds": load_seconds, **asdict(engine.statistics)}
    for phase in ("prefill", "decode"):
        figures[f"{phase}_tokens_per_second"] = figures[f"{phase}_tokens"] / (figures[f"{phase}_seconds"] or 1)
    if completions is None:
        note((_REPORT + (_GUESSES if figures["guessed_tokens"] else "")).format(**figures))
    else:
        print(json.dumps({"completions": completions, **figures}, ensure_ascii=False), flush=True)


_REPORT = (
    "load {load_seconds:.1f} s | compile {compile_seconds:.1f} s | "
    "prefill {prefill_tokens} tokens at {prefill_tokens_per_second:.0f}/s | "
    "decode {decode_tokens} tokens at {decode_tokens_per_second:.1f}/s"
)
_GUESSES = " | {accepted_guesses} of {guessed_tokens} guesses right"
