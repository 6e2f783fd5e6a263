"""`jaxllm generate`."""

import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import jaxllm
from jaxllm.cli.flags import LOADING, SAMPLING, Model, with_flags
from jaxllm.cli.prompts import find_tokenizer, parse_token_ids, read_prompts
from jaxllm.errors import JaxLLMError
from jaxllm.inference.options import DEFAULT_SLOTS, SamplingOptions

_LOGPROBS = Annotated[int | None, Option(help="With --json: log-probabilities, and this many alternatives.")]


@with_flags(loading=LOADING, sampling=SAMPLING | {"logprobs": _LOGPROBS})
def generate(
    model: Model,
    prompt: Annotated[str | None, Argument(help="Read from standard input if left out.")] = None,
    *,
    prompt_file: Annotated[Path | None, Option(help='A prompt a line; in a .jsonl file, {"prompt": ...}.')] = None,
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's chat message.")] = False,
    token_ids: Annotated[bool, Option("--token-ids", help="Prompts and replies are ids, like 1,42,7.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the completions and speeds as one object.")] = False,
    loading: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Continue a prompt, then report the speed."""
    # Whatever can be refused without the weights is refused before they load.
    SamplingOptions().updated(sampling)
    if "logprobs" in sampling and not as_json:
        raise JaxLLMError("--logprobs needs --json.")
    if chat and token_ids:
        raise JaxLLMError("--chat takes text, so it cannot be used with --token-ids.")
    texts = read_prompts(prompt, prompt_file)
    start = time.perf_counter()
    prompts = _encode(texts, model, loading.get("revision"), chat=chat, token_ids=token_ids)
    if len(prompts) < DEFAULT_SLOTS:
        loading.setdefault("max_batch_size", len(prompts))
    engine = jaxllm.load(model, **loading)._engine
    load_seconds = time.perf_counter() - start

    requests, completions = engine.prepare(prompts, sampling), []
    with engine.running(requests):
        for text, request in zip(texts, requests, strict=True):
            if not as_json and len(texts) > 1:
                print(f"> {text}", file=sys.stderr)
            if not as_json and not token_ids:
                for piece in engine.pieces(request):
                    print(piece, end="", flush=True)
            completion = engine.wait(request)
            completions.append({"prompt": text, **asdict(completion)})
            if not as_json:
                print(",".join(map(str, completion.token_ids)) if token_ids else "", flush=True)

    figures = {"load_seconds": load_seconds, **asdict(engine.statistics)}
    for phase in ("prefill", "decode"):
        figures[f"{phase}_tokens_per_second"] = figures[f"{phase}_tokens"] / (figures[f"{phase}_seconds"] or 1)
    if as_json:
        print(json.dumps({"completions": completions, **figures}, ensure_ascii=False))
    else:
        print(_REPORT.format(**figures), file=sys.stderr)


_REPORT = (
    "load {load_seconds:.1f} s | compile {compile_seconds:.1f} s | "
    "prefill {prefill_tokens} tokens at {prefill_tokens_per_second:.0f}/s | "
    "decode {decode_tokens} tokens at {decode_tokens_per_second:.1f}/s"
)


def _encode(texts: list[str], model: str, revision: str | None, *, chat: bool, token_ids: bool) -> list[Any]:
    if token_ids:
        return [parse_token_ids(text) for text in texts]
    tokenizer = find_tokenizer(model, revision)
    if chat:
        return [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in texts]
    return [tokenizer.encode_prompt(text) for text in texts]
