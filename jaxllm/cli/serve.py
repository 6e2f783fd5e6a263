"""`jaxllm serve`."""

import os
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

import jaxllm
from jaxllm.cli.flags import DRAFTING, HOSTS, LOADING, PREFIXES, SEEING, Model, TemplateKwargs, with_flags
from jaxllm.cli.process import importing, join_hosts, note
from jaxllm.errors import JaxLLMError, optional_import, positive_int


@with_flags(loading=LOADING | DRAFTING | PREFIXES | SEEING, joining=HOSTS)
def serve(
    model: Model,
    *,
    host: Annotated[str, Option(help="0.0.0.0 listens to other machines too.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        list[str] | None, Option(help="Clients must send one. Repeat it, or better, list them in JAXLLM_API_KEY.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="A site whose pages may use it, like http://localhost:3000. Repeat it for more.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="A name by which clients reach it, as through a proxy. Repeat it for more.")
    ] = None,
    model_name: Annotated[str | None, Option(help="What clients call the model. By default, MODEL.")] = None,
    max_queue: Annotated[int, Option(help="Choices that may wait to run. More get a 429.", min=0)] = 256,
    max_body_mib: Annotated[int, Option(help="A larger request gets a 413.")] = 32,
    text_only: Annotated[bool, Option("--text-only", help="Leave a vision tower unloaded.")] = False,
    chat_template_kwargs: TemplateKwargs = None,
    loading: dict[str, Any],
    joining: dict[str, Any],
) -> None:
    """Serve the OpenAI API. SIGTERM or Ctrl-C lets running requests finish, and a second one does not."""
    if not api_key and (listed := os.environ.get("JAXLLM_API_KEY")) is not None:
        api_key = listed.split() or [""]
    if not host:
        raise JaxLLMError("--host is empty. Give 127.0.0.1, or 0.0.0.0 for every interface.")
    body_bytes = 2**20 * positive_int("max_body_mib", max_body_mib)
    with importing():
        for module in ("fastapi", "prometheus_client", "uvicorn"):
            optional_import(module, "serve")
        from jaxllm.devices import hosts
        from jaxllm.requests.prepare import open_model
        from jaxllm.server import app, running
        from jaxllm.server.access import Access
        from jaxllm.text.chats import Chat, read_template_kwargs
        from jaxllm.text.tokenizer import NO_TOKENIZER

    template_kwargs = read_template_kwargs(chat_template_kwargs)
    access = Access(host, api_key or [], allow_origin or [], allow_host or [])

    def load() -> jaxllm.LanguageModel:
        with hosts.together():
            source, builder = open_model(model, loading)
            if builder.sight and not text_only:
                for module in ("PIL", "av"):
                    optional_import(module, "vision")
            if builder.tokenizer is None:
                raise JaxLLMError(f"{model} {NO_TOKENIZER}, and the API answers in text.")
            for name in template_kwargs:
                template = builder.tokenizer.template(has_tools=False)
                if template.unread(template.prepared(Chat([], {"tools": None, name: template_kwargs[name]}))):
                    note(f"The chat template never reads {name}, which --chat-template-kwargs sets.")
        if text_only:
            blind = replace(source.description, tower=None, why_blind="the server was started with --text-only")
            source = replace(source, description=blind)
        return jaxllm.load(source, **{"prefix_cache_gib": 1, **loading})

    join_hosts(joining)
    running.serve(load, host, port, app.Settings(model_name or model, access, max_queue, body_bytes, template_kwargs))
