"""Sending a trace to a server with OpenAI's completions API, and timing its streams."""

import asyncio
import errno
import re
import time
from collections.abc import AsyncIterator, Callable

import aiohttp
from pydantic import BaseModel, ValidationError
from yarl import URL

from jaxllm.analysis.traces import Timing, TraceRequest
from jaxllm.errors import JaxLLMError

_CONNECT_SECONDS = 30
_SILENT_SECONDS = 3600  # a request may be queued behind all the others
_LONGEST_MESSAGE = 500  # bytes of a server's error
_END_OF_EVENT = re.compile(rb"\r?\n\r?\n")


class _Choice(BaseModel):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


class TraceClient:
    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        self._url = _completions_url(url)
        self._model = model
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.shown_url = str(self._url.with_user(None).with_query(None))  # either may hold a secret
        self._secrets = [secret for secret in (api_key, self._url.password, *self._url.query.values()) if secret]

    def run(self, trace: list[TraceRequest], concurrency: int, advance: Callable[[int], None]) -> list[Timing]:
        """Each of `concurrency` clients sends the next request once its last has ended. Any failure ends the run."""
        try:
            return asyncio.run(self._run(trace, concurrency, advance))
        except (aiohttp.ClientError, ValueError) as error:
            cause = error.message if isinstance(error, aiohttp.ClientResponseError) else error  # which has the URL
            advice = " Lower --concurrency, or raise ulimit -n." * (getattr(error, "errno", 0) == errno.EMFILE)
            raise JaxLLMError(f"A request to {self.shown_url} failed: {self._printable(str(cause))}{advice}") from None

    async def _run(self, trace: list[TraceRequest], concurrency: int, advance: Callable[[int], None]) -> list[Timing]:
        turns = asyncio.Semaphore(concurrency)
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS)
        # Servers close idle connections, and a request that met a closed one would fail.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)

        async def in_turn(session: aiohttp.ClientSession, request: TraceRequest) -> Timing:
            async with turns:
                timing = await self._send(session, request)
            advance(1)
            return timing

        async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=self._headers) as session:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(in_turn(session, request)) for request in trace]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _send(self, session: aiohttp.ClientSession, request: TraceRequest) -> Timing:
        body = {
            "model": self._model,
            "prompt": request.ids,
            "max_tokens": request.reply_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent = time.perf_counter()
        async with session.post(self._url, json=body, allow_redirects=False) as response:
            if response.status == 200:
                return await self._timed(response.content, Timing(sent))
            message = b""
            while len(message) < _LONGEST_MESSAGE and (piece := await response.content.readany()):
                message += piece
            advice = " Lower --concurrency." * (response.status == 429)
            raise self._error(f"status {response.status}", message, advice)

    async def _timed(self, stream: aiohttp.StreamReader, timing: Timing) -> Timing:
        usage, is_finished = None, False
        async for arrived, data in _events(stream):
            chunk = self._parsed(data)
            usage = chunk.usage or usage
            if is_finished or not chunk.choices:
                continue
            choice = chunk.choices[0]
            is_finished = bool(choice.finish_reason)
            # A token may have no text. But some servers close with a chunk that has only the reason.
            brings_tokens = choice.text or not (is_finished and timing.deliveries)
            if brings_tokens and arrived not in timing.deliveries[-1:]:
                timing.deliveries.append(arrived)
        if not (usage and is_finished):
            raise JaxLLMError(
                f"A stream from {self.shown_url} ended without its finish reason or its count of tokens. "
                'Either it was cut, or the server does not stream completions and follow "include_usage".'
            )
        timing.prompt_tokens, timing.output_tokens = usage.prompt_tokens, usage.completion_tokens
        return timing

    def _parsed(self, data: bytes) -> _Chunk:
        try:
            chunk = _Chunk.model_validate_json(data)
        except ValidationError:
            raise self._error("an event that is no completion", data) from None
        if chunk.error:
            raise self._error("an error", data)
        return chunk

    def _error(self, what: str, body: bytes, advice: str = "") -> JaxLLMError:
        return JaxLLMError(
            f"{self.shown_url} answered with {what}: {self._printable(body.decode(errors='replace'))}{advice}"
        )

    def _printable(self, message: str) -> str:
        """A server's error may quote the request."""
        for secret in self._secrets:
            message = message.replace(secret, "***")
        return " ".join(message[:_LONGEST_MESSAGE].split())


async def _events(stream: aiohttp.StreamReader) -> AsyncIterator[tuple[float, bytes]]:
    """The data of each server-sent event, with its time of arrival. Events that come in one read have one time."""
    pending = b""
    async for piece in stream.iter_any():
        arrived = time.perf_counter()
        *events, pending = _END_OF_EVENT.split(pending + piece)
        for event in events:
            fields = [line.partition(b":")[::2] for line in event.splitlines()]
            kind = dict(fields).get(b"event", b"message").strip()
            data = b"\n".join(value for name, value in fields if name == b"data").strip()
            if data == b"[DONE]":
                return
            if data and kind in (b"message", b"error"):
                yield arrived, data


def _completions_url(text: str) -> URL:
    """From a server's root, its base URL, or the route itself."""
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise JaxLLMError("--url must be like http://127.0.0.1:8000/v1.")
    base = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
    return url.with_path(f"{base}/completions").with_query(url.query)
