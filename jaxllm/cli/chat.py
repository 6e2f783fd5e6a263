"""`jaxllm chat`."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

import jaxllm
from jaxllm.cli.flags import (
    DRAFTING,
    HOSTS,
    LOADING,
    PREFIXES,
    SAMPLING,
    SEEING,
    Images,
    Model,
    TemplateKwargs,
    Videos,
    with_flags,
)
from jaxllm.cli.process import join_hosts, note
from jaxllm.cli.prompts import read_sampling
from jaxllm.cli.replies import note_if_cut, print_reply
from jaxllm.errors import JaxLLMError
from jaxllm.files import decode_text
from jaxllm.requests.options import SamplingOptions


@with_flags(loading=LOADING | DRAFTING | PREFIXES | SEEING, sampling=SAMPLING, joining=HOSTS)
def chat(
    model: Model,
    *,
    system: Annotated[str | None, Option(help="A system message to open the chat with.")] = None,
    chat_template_kwargs: TemplateKwargs = None,
    images: Images = None,
    videos: Videos = None,
    loading: dict[str, Any],
    sampling: dict[str, Any],
    joining: dict[str, Any],
) -> None:
    """Chat, a message a line. /reset starts again, Ctrl-C cuts a reply short, and /exit or Ctrl-D ends."""
    opening: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    # Whatever can be refused without the weights is refused before they load.
    sampling = read_sampling(sampling)
    rows = SamplingOptions().merged(sampling).rows
    from jaxllm.devices import hosts
    from jaxllm.requests.prepare import open_model
    from jaxllm.requests.request import SharedSeed

    join_hosts(joining)
    with hosts.together():
        source, builder = open_model(model, loading)
        parts = [{"type": kind, kind: x} for kind, read in builder.read_media(images, videos).items() for x in read]
        trial = builder.encode_chat([*opening, _message("Hello", parts)], chat_template_kwargs=chat_template_kwargs)
        builder.prepare(trial, sampling, SharedSeed(0))
    engine = jaxllm.load(source, **{"max_batch_size": rows, "prefix_cache_gib": 1, **loading})._engine
    engine.compile()

    history, lines, at_terminal = opening, _lines(), hosts.from_first(sys.stdin.isatty)
    while (line := hosts.from_first(lambda: next(lines, None))) is not None:
        if line.strip() == "/exit":
            return
        if line.strip() == "/reset":
            history = opening
        elif line.strip():
            asked = [*history, _message(line, parts if history is opening else [])]
            try:
                rendered, media = builder.render_chat(asked, chat_template_kwargs=chat_template_kwargs)
                rendered = replace(rendered, ids=hosts.gather(rendered.ids)[0])  # a template may read the clock
                (group,) = engine.groups_for([engine.builder.lay_out(rendered, media)], [sampling])
                texts: list[str] = []
                # One host cannot cut a reply short, since the others would go on.
                with engine.running([group]), suppress(KeyboardInterrupt) if hosts.count() == 1 else nullcontext():
                    print_reply(engine.deltas(group.first), texts)
                note_if_cut(group.first)
            except JaxLLMError as error:
                if not at_terminal:
                    raise
                note(f"Error: {error} /reset starts a new chat.")
            else:
                history = [*asked, {"role": "assistant", "content": "".join(texts)}]


def _message(text: str, pictures: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*pictures, {"type": "text", "text": text}]}


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (decode_text(line, "Standard input").removesuffix("\n") for line in sys.stdin.buffer)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` editing and history)
    with suppress(EOFError):
        while True:
            yield input("> ")
