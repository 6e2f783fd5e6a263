"""Sending a reply, whole or as server-sent events, for as long as its client stays."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from jaxllm.server.protocol import ApiError
from jaxllm.server.resources import Pool
from jaxllm.server.responses import Json, Reply
from jaxllm.server.worker import Progress

_EVENTS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_PIECE = 2**16  # bytes. Sent at once, a reply would lie in the socket's buffer after its place was given back.
_QUICK_LOGPROBS = 2**10  # that the event loop may render itself


class Deferred(Response):
    """A response that does its own sending."""

    def __init__(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(send)


async def while_connected(receive: Receive, respond: Awaitable[None]) -> bool:
    """Tells whether it ran to its end. Starlette would notice a lost client only at the next write."""
    # The body has been read, so all that can still be received is the disconnect.
    work, leaving = asyncio.ensure_future(respond), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            return False
        work.result()
        return True
    finally:
        leaving.cancel()
        if work.cancel():
            await asyncio.gather(work, return_exceptions=True)
        del work  # its error refers to this frame, and such a cycle would keep the body in memory


def as_json(value: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encoded(value), status, headers, "application/json")


async def send_whole(reply: Reply, news: AsyncIterator[list[Progress]], send: Send, pool: Pool) -> int:
    """Each choice is encoded when it ends, which takes far less memory than its objects."""
    running: dict[int, list[Progress]] = {}
    finished: dict[int, bytes] = {}
    async for some in news:
        for progress in some:
            running.setdefault(progress.choice, []).append(progress)
            if progress.finish_reason:
                own = running.pop(progress.choice)
                finished[progress.choice] = await _rendered(lambda x: _encoded(reply.whole_choice(x)), own, pool)
    opening = _encoded(reply.without_choices()).removesuffix(b"}") + b',"choices":['
    await _send_all(opening + b",".join(map(finished.pop, sorted(finished))) + b"]}", send)
    return 200


async def send_json(make: Callable[[], Json], send: Send, pool: Pool) -> None:
    await _send_all(await pool.run(lambda: _encoded(make())), send)


async def _send_all(data: bytes, send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await _send_body(data, send, is_last=True)


async def send_stream(reply: Reply, news: AsyncIterator[list[Progress]], send: Send, pool: Pool) -> int:
    """Gives the status to count. The one on the wire is sent first, so a failure travels as an event."""

    def events_of(some: list[Progress]) -> bytes:
        return b"".join(_events(reply.chunks(progress)) for progress in some)

    await send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
    try:
        async for some in news:
            await _send_body(await _rendered(events_of, some, pool), send, is_last=False)
        last, status = reply.last_chunks(), 200
    except ApiError as error:
        last, status = [error.body], error.status
    await _send_body(_events(last) + b"data: [DONE]\n\n", send, is_last=True)
    return status


async def _rendered(render: Callable[[list[Progress]], bytes], news: list[Progress], pool: Pool) -> bytes:
    if sum(progress.logprob_count for progress in news) <= _QUICK_LOGPROBS:
        return render(news)
    return await pool.run(lambda: render(news))


async def _send_body(data: bytes, send: Send, *, is_last: bool) -> None:
    for start in range(0, len(data), _PIECE):
        has_more = start + _PIECE < len(data) or not is_last
        await send({"type": "http.response.body", "body": data[start : start + _PIECE], "more_body": has_more})


def _events(chunks: list[Json]) -> bytes:
    return b"".join(b"data: %s\n\n" % _encoded(chunk) for chunk in chunks)


def _encoded(value: Json) -> bytes:
    """In ASCII, so that no client splits an event at a character such as U+2028."""
    return json.dumps(value, separators=(",", ":")).encode()
