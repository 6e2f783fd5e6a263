"""The routes, and the limits that guard them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jaxllm.devices.cache_size import MODEST_SLOTS
from jaxllm.engine.groups import SequenceGroup
from jaxllm.engine.sequence import NOT_FINITE
from jaxllm.errors import JaxLLMError
from jaxllm.requests.grammar import DeadEnd
from jaxllm.server.access import Access, bearer_token, check_content_type
from jaxllm.server.connections import STALL_SECONDS
from jaxllm.server.metrics import Metrics
from jaxllm.server.preparation import Preparer
from jaxllm.server.protocol import (
    SMALL_BODY,
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
    check_model,
)
from jaxllm.server.requests import ParsedBody
from jaxllm.server.resources import Budget, Pool, Share
from jaxllm.server.responses import Json, Reply, tokens_reply
from jaxllm.server.transport import Deferred, as_json, send_json, send_stream, send_whole, while_connected
from jaxllm.server.worker import Progress, Worker

LARGEST_BODIES_AT_ONCE = 8
MAX_HELD_LOGPROBS = 2**23  # of all the replies that are not yet sent
_GONE = 499  # how the metrics count a client that left
_FAILED = "The server failed. Its log has the cause."


@dataclass(frozen=True)
class Settings:
    model_name: str
    access: Access
    max_queue: int  # choices that may wait to run
    max_body_bytes: int
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # for every chat


class Service:
    """Answers /health from the start, and the rest once `start` has given it a worker."""

    _preparer: Preparer

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._worker: Worker | None = None
        self._places = Budget(0, f"The queue of {settings.max_queue} is full.")
        self._body_bytes = Budget(LARGEST_BODIES_AT_ONCE * settings.max_body_bytes, "Too many large bodies wait.")
        self._logprobs = Budget(MAX_HELD_LOGPROBS, "Too many log-probabilities wait to be sent.")
        self._rendering = Pool(1)
        self._metrics = Metrics(lambda: self._places.used)
        self._card = {"id": settings.model_name, "object": "model", "created": int(time.time()), "owned_by": "jaxllm"}
        # No pages of documentation, which would have a browser fetch scripts from elsewhere.
        routes = FastAPI(
            openapi_url=None, exception_handlers=dict.fromkeys((ApiError, HTTPException, 500), self._refusal)
        )
        routes.api_route("/health", methods=["GET", "HEAD"])(self._health)
        guarded = APIRouter(dependencies=[Depends(self._authorize)])
        guarded.get("/metrics")(self._prometheus)
        guarded.get("/v1/models")(self._models)
        guarded.get("/v1/models/{name:path}")(self._model)
        guarded.post("/v1/completions")(self._completion)
        guarded.post("/v1/chat/completions")(self._chat)
        for prefix in ("", "/v1"):  # vLLM has them at the root, and a client's base URL ends in /v1
            guarded.post(f"{prefix}/tokenize")(self._tokenize)
            guarded.post(f"{prefix}/detokenize")(self._detokenize)
        routes.include_router(guarded)
        self._routes = CORSMiddleware(
            routes,
            allow_origins=settings.access.origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],  # OpenAI's clients send several of their own
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """CORS only keeps a page from reading the answer, so a foreign page is refused before any route."""
        request = Request(scope)
        try:
            self._settings.access.check_page(request.headers)
        except ApiError as error:
            response = await self._refusal(request, error)
            await response(scope, receive, send)
        else:
            await self._routes(scope, receive, send)

    def start(self, worker: Worker) -> None:
        engine, own = worker.engine, self._settings
        self._metrics.watch(engine)
        self._card["max_model_len"] = engine.builder.max_length
        self._places.limit = engine.builder.slots + own.max_queue
        # Images and grammars take the host's memory, which the default cap on a batch does not consider.
        costly = engine.placement.given.max_batch_size or MODEST_SLOTS
        keys = own.access.api_keys
        self._preparer = Preparer(engine.builder, own.model_name, costly, self._places, keys, own.template_kwargs)
        self._worker = worker

    async def _health(self) -> Response:
        self._ready()
        return as_json({"status": "ok"})

    async def _prometheus(self) -> Response:
        return Response(self._metrics.text(), media_type="text/plain; version=0.0.4")

    async def _models(self) -> Response:
        return as_json({"object": "list", "data": [self._card]})

    async def _model(self, name: str) -> Response:
        check_model(name, self._settings.model_name)
        return as_json(self._card)

    async def _completion(self, request: Request) -> Response:
        return await self._answer(CompletionBody, request)

    async def _chat(self, request: Request) -> Response:
        return await self._answer(ChatBody, request)

    async def _tokenize(self, request: Request) -> Response:
        return await self._answer(TokenizeBody, request)

    async def _detokenize(self, request: Request) -> Response:
        return await self._answer(DetokenizeBody, request)

    async def _answer(self, kind: type[Body], request: Request) -> Response:
        check_content_type(request.headers)
        worker, arrived = self._ready(), time.monotonic()
        # A slow body must not hold a place, but a full queue need not wait for the body to say so.
        with Share(self._places) as place:
            place.resize(1)

        async def reply_to(data: bytearray, body_bytes: Share, send: Send) -> None:
            async with AsyncExitStack() as held:
                parsed, groups = await self._preparer.prepare(kind, data, bearer_token(request.headers), held)
                body_bytes.resize(0)
                if not groups:
                    await send_json(lambda: tokens_reply(parsed, worker.engine.builder), send, self._rendering)
                    self._count(request, 200)
                    return
                reply = Reply(parsed, groups[0].request.stop_ids, worker.engine.builder, self._settings.model_name)
                news = await held.enter_async_context(aclosing(self._progress(worker, parsed, groups, arrived, held)))
                del groups  # so that each is freed when it ends
                status = await (send_stream if parsed.stream else send_whole)(reply, news, send, self._rendering)
            self._count(request, status, reply.usage)

        async def respond(send: Send) -> None:
            with Share(self._body_bytes) as body_bytes:
                data = await self._read(request, body_bytes)
                if not await while_connected(request.receive, reply_to(data, body_bytes, send)):
                    self._count(request, _GONE)

        return Deferred(respond)

    async def _progress(
        self, worker: Worker, parsed: ParsedBody, groups: list[SequenceGroup], arrived: float, held: AsyncExitStack
    ) -> AsyncGenerator[list[Progress], None]:
        """Leaving it early cancels the choices."""
        queue = asyncio.Queue[list[Progress] | None]()  # None once there is no room for more
        loop = asyncio.get_running_loop()
        logprobs = held.enter_context(Share(self._logprobs))
        unfinished, is_first, is_open = parsed.n * len(parsed.prompts), True, True

        def count(news: list[Progress]) -> int:
            return 0 if parsed.options.logprobs is None else sum(x.logprob_count for x in news)

        def arrive(news: list[Progress]) -> None:
            """They are counted here, since a slow reader may not take them for long."""
            nonlocal is_open
            if is_open:
                try:
                    logprobs.resize(logprobs.amount + count(news))
                    queue.put_nowait(news)
                except ApiError:
                    is_open = False
                    cancel()
                    queue.put_nowait(None)

        cancel = worker.submit(groups, lambda news: loop.is_closed() or loop.call_soon_threadsafe(arrive, news))
        del groups
        try:
            while unfinished:
                if (news := await queue.get()) is None:
                    raise self._logprobs.refusal()
                if error := next((progress.error for progress in news if progress.error), None):
                    raise _as_told(error)
                if is_first:
                    self._metrics.first_token.observe(time.monotonic() - arrived)
                is_first = False
                unfinished -= sum(bool(progress.finish_reason) for progress in news)
                yield news
                if parsed.stream:
                    logprobs.resize(logprobs.amount - count(news))
            self._metrics.duration.observe(time.monotonic() - arrived)
        finally:
            is_open = False
            cancel()

    async def _read(self, request: Request, body_bytes: Share) -> bytearray:
        """Bytes count as they arrive. Those of a small body are bounded by the number of connections alone."""
        limit, data = self._settings.max_body_bytes, bytearray()
        too_large = f"The body is over the limit of {limit} bytes."
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(413, too_large)
        try:
            async with asyncio.timeout(STALL_SECONDS):
                async for part in request.stream():
                    data += part
                    if len(data) > limit:
                        raise ApiError(413, too_large)
                    if len(data) > SMALL_BODY:
                        body_bytes.resize(len(data))
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {STALL_SECONDS} s.") from None
        except ClientDisconnect:
            raise ApiError(_GONE, "The client left.") from None
        return data

    def _ready(self) -> Worker:
        if self._worker is None or self._worker.draining:
            raise ApiError(503, "The server is stopping." if self._worker else "The model is still loading.")
        return self._worker

    async def _authorize(self, request: Request) -> None:
        self._settings.access.check_key(request.headers)

    async def _refusal(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}")
        refusal = error if isinstance(error, ApiError) else ApiError(500, _FAILED)
        self._count(request, refusal.status)
        headers = {429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}}
        return as_json(refusal.body, refusal.status, headers.get(refusal.status))

    def _count(self, request: Request, status: int, usage: Json | None = None) -> None:
        self._metrics.requests.labels(getattr(request.scope.get("route"), "path", "other"), status).inc()
        if usage:
            for kind, count in (usage | usage["prompt_tokens_details"]).items():
                if kind in ("prompt_tokens", "completion_tokens", "cached_tokens"):
                    self._metrics.tokens.labels(kind.removesuffix("_tokens")).inc(count)


def _as_told(error: JaxLLMError) -> ApiError:
    """A step's failure may quote any request in its batch, so only the log gets it."""
    if isinstance(error, DeadEnd):
        return ApiError(400, str(error))
    if str(error) == NOT_FINITE:
        return ApiError(500, str(error))
    logging.getLogger("jaxllm").error("A request failed: %s", error, exc_info=error.__cause__)
    return ApiError(500, _FAILED)
