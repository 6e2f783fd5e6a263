"""Sending a trace to a server with OpenAI's completions API, and timing its streams."""

import asyncio
import time
from collections.abc import Callable

import aiohttp
from pydantic import BaseModel, ValidationError
from yarl import URL

from jaxllm.analysis.traces import Timing, TraceRequest
from jaxllm.errors import JaxLLMError, brief

_CONNECT_SECONDS = 30
_SILENT_SECONDS = 3600  # a request may be queued behind all the others
_LONGEST_MESSAGE = 500  # bytes of a server's error


class _Choice(BaseModel):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(BaseModel):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: object = None


class TraceClient:
    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        self._url = _completions_url(url)
        self._model = model
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.shown_url = str(self._url.with_user(None).with_query(None))  # either may hold a secret

    def run(self, trace: list[TraceRequest], concurrency: int, advance: Callable[[int], None]) -> list[Timing]:
        """Each of `concurrency` clients sends the next request once its last has ended. Any failure ends the run."""
        try:
            return asyncio.run(self._run(trace, concurrency, advance))
        except (aiohttp.ClientError, ValueError) as error:
            cause = error.message if isinstance(error, aiohttp.ClientResponseError) else error  # which has the URL
            raise JaxLLMError(f"A request to {self.shown_url} failed: {' '.join(str(cause).split())}") from None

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
        timing, usage = Timing(time.perf_counter()), None
        async with session.post(self._url, json=body, allow_redirects=False) as response:
            if response.status != 200:
                raise self._error(f"status {response.status}", await response.content.read(_LONGEST_MESSAGE))
            async for line in response.content:
                if chunk := self._parsed(line):
                    usage = chunk.usage or usage
                    if _brings_tokens(chunk, is_first=not timing.deliveries):
                        timing.deliveries.append(time.perf_counter())
        if not (usage and timing.deliveries):
            raise JaxLLMError(
                f"A stream from {self.shown_url} ended without its tokens or their count. "
                'The server must stream completions, and follow "include_usage".'
            )
        timing.prompt_tokens, timing.output_tokens = usage.prompt_tokens, usage.completion_tokens
        return timing

    def _parsed(self, line: bytes) -> _Chunk | None:
        field, _, data = line.partition(b":")
        if field != b"data" or data.strip() in (b"", b"[DONE]"):
            return None
        try:
            chunk = _Chunk.model_validate_json(data)
        except ValidationError:
            raise self._error("an event that is no completion", data) from None
        if chunk.error:
            raise self._error("an error", data)
        return chunk

    def _error(self, what: str, body: bytes) -> JaxLLMError:
        text = " ".join(body[:_LONGEST_MESSAGE].decode(errors="replace").split())
        advice = " Lower --concurrency." if what == "status 429" else ""
        return JaxLLMError(f"{self.shown_url} answered with {what}: {text}{advice}")


def _brings_tokens(chunk: _Chunk, *, is_first: bool) -> bool:
    """A token may have no text. Some servers close with a chunk that has only the reason, and that is no delivery."""
    return any(choice.text or is_first or not choice.finish_reason for choice in chunk.choices)


def _completions_url(text: str) -> URL:
    """From a server's root, its base URL, or the route itself."""
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise JaxLLMError(f"--url must be like http://127.0.0.1:8000/v1, not {brief(text)}.")
    base = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
    return url.with_path(f"{base}/completions").with_query(url.query)
