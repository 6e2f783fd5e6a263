"""Sending a reply, whole or as server-sent events, for as long as its client stays."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from jaxllm.server.protocol import ApiError
from jaxllm.server.replies import Json, Reply
from jaxllm.server.worker import Progress

_EVENTS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class WhileConnected(Response):
    """Starlette would notice a lost client only at the next write, which may be after the whole reply."""

    def __init__(self, respond: Callable[[Send], Awaitable[None]], on_leaving: Callable[[], None]) -> None:
        super().__init__()
        self._respond, self._on_leaving = respond, on_leaving

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so all that can still be received is the disconnect.
        work, leaving = asyncio.ensure_future(self._respond(send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            unfinished = work.cancel()
        if unfinished:
            self._on_leaving()
            await asyncio.wait((work,))
        else:
            work.result()


def as_json(value: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encoded(value), status, headers, "application/json")


async def send_whole(reply: Reply, news: AsyncIterator[list[Progress]], send: Send) -> int:
    gathered = [progress async for some in news for progress in some]
    response = await run_in_threadpool(lambda: as_json(reply.whole(gathered)))  # many log-probabilities take a while
    await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body})
    return 200


async def send_stream(reply: Reply, news: AsyncIterator[list[Progress]], send: Send) -> int:
    """Gives the status to count. The one on the wire is sent first, so a failure travels as an event."""

    async def events(chunks: list[Json], end: bytes = b"") -> None:
        data = b"".join(b"data: %s\n\n" % _encoded(chunk) for chunk in chunks) + end
        await send({"type": "http.response.body", "body": data, "more_body": not end})

    await send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
    try:
        async for some in news:
            await events([chunk for progress in some for chunk in reply.chunks(progress)])
        last, status = reply.last_chunks(), 200
    except ApiError as error:
        last, status = [error.body], error.status
    await events(last, b"data: [DONE]\n\n")
    return status


def _encoded(value: Json) -> bytes:
    """In ASCII, so that no client splits an event at a character such as U+2028."""
    return json.dumps(value, separators=(",", ":")).encode()
