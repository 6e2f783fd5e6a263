"""Taking a body through its stages, each in threads of its own, until the engine can start on it."""

import asyncio
import hmac
import json
import secrets
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from jaxllm.engine.groups import SequenceGroup
from jaxllm.requests.prepare import RequestBuilder
from jaxllm.server import protocol, requests
from jaxllm.server.protocol import CLIENT_FIELDS, SMALL_BODY, ApiError, Body, Conversation, GeneratingBody
from jaxllm.server.requests import ParsedBody
from jaxllm.server.resources import Budget, Pool, Share

AHEAD = 4  # requests beyond the slots that may hold images, and as many for videos and for grammars
SHORT_CHAT = 64  # items


class _LongChat(Exception):
    """Even a small body can hold enough messages to keep a template busy for many seconds."""


class _CostlyPool(Pool):
    """What it makes is large, and lasts as long as its request. So it works only a little ahead of the engine."""

    def __init__(self, threads: int, slots: int) -> None:
        super().__init__(threads)
        self.turns = asyncio.Semaphore(slots + AHEAD)


class Preparer:
    def __init__(
        self,
        builder: RequestBuilder,
        model_name: str,
        slots: int,
        places: Budget,
        keys: Collection[str],
        template_kwargs: Mapping[str, Any],
    ) -> None:
        self._template_kwargs = template_kwargs
        self._builder, self._model_name, self._places = builder, model_name, places
        self._small_bodies = Pool(2)
        self._large_bodies = Pool(2)
        self._long_chats = Pool(2)
        self._images = _CostlyPool(1, slots)
        self._videos = _CostlyPool(1, slots)
        self._grammars = _CostlyPool(2, slots)
        most = places.limit * 3 // 4  # the rest of the queue is left for plain text, and for other API keys
        self._slow_places = Budget(most, "Too many large bodies, long chats, images, videos or schemas wait.")
        self._places_by_key = {
            key: Budget(most, "Too many requests with this API key wait.")
            for key in (keys if len(set(keys)) > 1 else ())
        }
        self._secret = secrets.token_bytes(32)

    async def prepare(
        self, kind: type[Body], data: bytearray, api_key: str, held: AsyncExitStack
    ) -> tuple[ParsedBody, list[SequenceGroup]]:
        """Empties `data`. What the request must keep until its reply is sent goes on `held`."""
        of_key = [self._places_by_key[api_key]] if self._places_by_key else []
        places = held.enter_context(Share(self._places, *of_key))
        places.resize(1)
        with Share(self._slow_places) as slow_places:
            is_large = len(data) > SMALL_BODY
            slow_places.resize(int(is_large))
            pool = self._large_bodies if is_large else self._small_bodies
            try:
                parsed = await pool.run(partial(self._read, kind, data, api_key, short_only=True))
            except _LongChat:
                parsed = None
            if parsed is None:  # it waits as bytes, which take far less memory than their objects
                slow_places.resize(1)
                parsed = await self._long_chats.run(partial(self._read, kind, data, api_key, short_only=False))
            choices = parsed.n * len(parsed.prompts)
            if choices > self._places.limit:
                raise ApiError(
                    400, f"This asks for {choices} choices, and the server holds {self._places.limit} at most."
                )
            places.resize(choices)
            slow_places.resize(choices if parsed.has_media or parsed.has_grammar else 0)
            if parsed.has_media:
                pool = self._videos if parsed.media["video"] else self._images
                await held.enter_async_context(pool.turns)
                parsed = await pool.run(partial(requests.decode_media, parsed, self._builder))
            if not issubclass(kind, GeneratingBody):
                return parsed, []
            if parsed.has_grammar:
                await held.enter_async_context(self._grammars.turns)
            pool = self._grammars if parsed.has_grammar else self._small_bodies
            return parsed, await pool.run(partial(requests.groups_for, parsed, self._builder))

    def _read(self, kind: type[Body], data: bytearray, api_key: str, *, short_only: bool) -> ParsedBody:
        body = protocol.parse(kind, data)
        if short_only and isinstance(body, Conversation) and body.item_count > SHORT_CHAT:
            raise _LongChat
        data.clear()
        protocol.check_model(body.model, self._model_name)
        # With a secret, so that no client can search for a name whose scope is another's.
        client = json.dumps([api_key, *(getattr(body, name) for name in CLIENT_FIELDS)])
        scope = int.from_bytes(hmac.digest(self._secret, client.encode(), "sha256")[:8]) >> 1
        return requests.read(body, self._builder, scope, self._template_kwargs)
