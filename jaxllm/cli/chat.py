"""`jaxllm chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

import jaxllm
from jaxllm.cli.flags import LOADING, SAMPLING, Model, with_flags
from jaxllm.cli.prompts import find_tokenizer
from jaxllm.errors import JaxLLMError
from jaxllm.files import decode_text
from jaxllm.inference.options import SamplingOptions


@with_flags(loading=LOADING, sampling=SAMPLING)
def chat(
    model: Model,
    *,
    system: Annotated[str | None, Option(help="A system message to open the chat with.")] = None,
    loading: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Chat, a message a line. /reset starts again, Ctrl-C cuts a reply short, and /exit or Ctrl-D ends."""
    opening = [{"role": "system", "content": system}] if system else []
    # Whatever can be refused without the weights is refused before they load.
    SamplingOptions().updated(sampling)
    tokenizer = find_tokenizer(model, loading.get("revision"))
    tokenizer.encode_chat([*opening, {"role": "user", "content": "Hello"}])
    lm = jaxllm.load(model, **{"max_batch_size": 1, **loading})
    lm._engine.compile()

    history = opening
    for line in _lines():
        if line.strip() == "/exit":
            return
        if line.strip() == "/reset":
            history = opening
        elif line.strip():
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = _print_reply(lm.stream(tokenizer.encode_chat(asked), **sampling))
            except JaxLLMError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"Error: {error} /reset starts a new chat.", file=sys.stderr)
            else:
                history = [*asked, {"role": "assistant", "content": reply}]


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (decode_text(line, "Standard input").removesuffix("\n") for line in sys.stdin.buffer)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` editing and history)
    with suppress(EOFError):
        while True:
            yield input("> ")


def _print_reply(pieces: Iterator[str]) -> str:
    reply = ""
    with suppress(KeyboardInterrupt):
        for piece in pieces:
            reply += piece
            print(piece, end="", flush=True)
    print(flush=True)
    return reply
