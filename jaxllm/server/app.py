"""The routes, and the limits that guard them."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Send

from jaxllm.inference.constraints import DeadEnd
from jaxllm.server import orders, protocol
from jaxllm.server.metrics import Metrics
from jaxllm.server.protocol import ApiError, ChatBody, CompletionBody
from jaxllm.server.replies import Json, Reply
from jaxllm.server.transport import WhileConnected, as_json, send_stream, send_whole
from jaxllm.server.worker import Progress, Worker

STALL_SECONDS = 60  # for a body to arrive, and for a client to read anything
_GONE = 499  # how the metrics count a client that left


@dataclass(frozen=True)
class Settings:
    model_name: str
    api_key: str | None
    max_queue: int  # choices that may wait for a slot
    max_body_bytes: int


class Service:
    """Answers /health from the start, and the rest once `start` has given it a worker."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._in_hand, self._capacity = settings, 0, 0
        self._worker: Worker | None = None
        self._metrics = Metrics(lambda: self._in_hand)
        self._card = {"id": settings.model_name, "object": "model", "created": int(time.time()), "owned_by": "jaxllm"}
        # No pages of documentation, which would have a browser fetch scripts from elsewhere.
        self.app = FastAPI(
            openapi_url=None, exception_handlers=dict.fromkeys((ApiError, HTTPException, 500), self._refusal)
        )
        self.app.api_route("/health", methods=["GET", "HEAD"])(self._health)
        guarded = APIRouter(dependencies=[Depends(self._authorize)])
        guarded.get("/metrics")(self._prometheus)
        guarded.get("/v1/models")(self._models)
        guarded.get("/v1/models/{name:path}")(self._model)
        guarded.post("/v1/completions")(self._completion)
        guarded.post("/v1/chat/completions")(self._chat)
        self.app.include_router(guarded)

    def start(self, worker: Worker, slots: int) -> None:
        self._metrics.watch(worker.engine)
        self._card["max_model_len"] = worker.engine.intake.max_length
        self._capacity, self._worker = slots + self._settings.max_queue, worker

    async def _health(self) -> Response:
        self._ready()
        return as_json({"status": "ok"})

    async def _prometheus(self) -> Response:
        return Response(self._metrics.text(), media_type="text/plain; version=0.0.4")

    async def _models(self) -> Response:
        return as_json({"object": "list", "data": [self._card]})

    async def _model(self, name: str) -> Response:
        self._check_name(name)
        return as_json(self._card)

    async def _completion(self, request: Request) -> Response:
        return await self._answer(CompletionBody, request)

    async def _chat(self, request: Request) -> Response:
        return await self._answer(ChatBody, request)

    async def _answer(self, kind: type[CompletionBody | ChatBody], request: Request) -> Response:
        worker, arrived = self._ready(), time.monotonic()
        with self._room(1):  # which bounds the bodies in memory, and makes a 429 quick
            body = await run_in_threadpool(protocol.parse, kind, await self._read(request))
        self._check_name(body.model)

        async def respond(send: Send) -> None:
            with self._room(orders.choice_count(body)):
                asked = await run_in_threadpool(orders.read, body, worker.engine.intake)
                reply = Reply(asked, worker.engine.intake, self._settings.model_name)
                async with aclosing(self._progress(worker, asked.orders, arrived)) as news:
                    status = await (send_stream if body.stream else send_whole)(reply, news, send)
            self._count(request, status, reply.usage)

        return WhileConnected(respond, lambda: self._count(request, _GONE))

    async def _progress(
        self, worker: Worker, own: list[orders.Order], arrived: float
    ) -> AsyncGenerator[list[Progress], None]:
        """Leaving it early gives up the slots."""
        queue, loop, unfinished, first = (
            asyncio.Queue[list[Progress]](),
            asyncio.get_running_loop(),
            sum(order.options["n"] for order in own),
            True,
        )
        cancel = worker.submit(own, lambda news: loop.is_closed() or loop.call_soon_threadsafe(queue.put_nowait, news))
        try:
            while unfinished:
                news = await queue.get()
                if error := next((progress.error for progress in news if progress.error), None):
                    raise ApiError(400 if isinstance(error, DeadEnd) else 500, str(error))
                if first:
                    self._metrics.first_token.observe(time.monotonic() - arrived)
                unfinished, first = unfinished - sum(bool(progress.finish_reason) for progress in news), False
                yield news
            self._metrics.duration.observe(time.monotonic() - arrived)
        finally:
            cancel()

    @contextmanager
    def _room(self, choices: int) -> Iterator[None]:
        if choices > self._capacity:
            raise ApiError(400, f"This asks for {choices} choices, and the server holds {self._capacity} at most.")
        if self._in_hand + choices > self._capacity:
            raise ApiError(
                429, f"The queue of {self._settings.max_queue} is full. Try again.", code="rate_limit_exceeded"
            )
        self._in_hand += choices
        try:
            yield
        finally:
            self._in_hand -= choices

    async def _read(self, request: Request) -> bytes:
        limit, data = self._settings.max_body_bytes, bytearray()
        too_large = ApiError(413, f"The body is over the limit of {limit} bytes.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(STALL_SECONDS):
                async for part in request.stream():
                    data += part
                    if len(data) > limit:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {STALL_SECONDS} s.") from None
        except ClientDisconnect:
            raise ApiError(_GONE, "The client left.") from None
        return bytes(data)

    def _ready(self) -> Worker:
        if self._worker is None or self._worker.draining:
            raise ApiError(503, "The server is stopping." if self._worker else "The model is still loading.")
        return self._worker

    async def _authorize(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        key = self._settings.api_key
        if key and not (scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), key.encode())):
            raise ApiError(401, "The API key is missing or wrong. Send it as a Bearer token.", code="invalid_api_key")

    def _check_name(self, name: str | None) -> None:
        if name is not None and name != self._settings.model_name:
            message = f"The model {name[:200]!r} is not served here. This server has {self._settings.model_name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    async def _refusal(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}")
        refusal = error if isinstance(error, ApiError) else ApiError(500, "The server failed. Its log has the cause.")
        self._count(request, refusal.status)
        headers = {429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}}
        return as_json(refusal.body, refusal.status, headers.get(refusal.status))

    def _count(self, request: Request, status: int, usage: Json | None = None) -> None:
        self._metrics.requests.labels(getattr(request.scope.get("route"), "path", "other"), status).inc()
        if usage:
            for kind, count in (usage | usage["prompt_tokens_details"]).items():
                if kind in ("prompt_tokens", "completion_tokens", "cached_tokens"):
                    self._metrics.tokens.labels(kind.removesuffix("_tokens")).inc(count)
