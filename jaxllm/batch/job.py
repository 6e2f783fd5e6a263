"""Batch jobs: many prompts in, and a file of results that a later run can continue."""

import inspect
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from jaxllm.api import load
from jaxllm.batch.old_checksum import old_checksum
from jaxllm.batch.prompts import as_json, listed_records, read_prompt_file
from jaxllm.batch.results import ResultFile, begins_in_old_format, open_results, result_of
from jaxllm.batch.settings import Settings, held_checksums
from jaxllm.checkpoints.opening import Location
from jaxllm.devices import hosts
from jaxllm.devices.cache_size import MODEST_SLOTS
from jaxllm.engine.engine import Engine
from jaxllm.engine.groups import SequenceGroup
from jaxllm.errors import JaxLLMError, blaming, brief
from jaxllm.language_model import LanguageModel
from jaxllm.media.parts import Media
from jaxllm.progress import progress_bar
from jaxllm.requests.options import MEDIA_KEYS, SamplingOptions, on_top_of
from jaxllm.requests.prepare import check_alike, drawn_seed, open_model
from jaxllm.requests.records import (
    CHAT_FIELDS,
    Record,
    encode_record,
    own_options,
    read_prompt,
    with_common_fields,
)
from jaxllm.requests.request import Request, SharedSeed
from jaxllm.text.tokenizer import NO_TOKENIZER

_QUEUED = 4096  # replies at a time, which bounds the memory that finished ones hold
_LOADING = frozenset(inspect.signature(load).parameters) - {"source"}


def generate_file(
    model: Location | LanguageModel,
    prompts: str | os.PathLike[str] | Iterable[Any],
    output: str | os.PathLike[str],
    *,
    chat: bool = False,
    progress: bool = False,
    **options: Any,
) -> Path:
    """Writes a line of JSON for each prompt to `output`, and gives that path. A later call goes on where this ends.

    `prompts` is a prompt file, or a list of texts, ids or records. The options are those of `generate`, and also those
    of `load` if the model is not loaded yet. With `chat`, a text is a user's message. Every host must make the call.
    """
    hosts.init_hosts()
    if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable | os.PathLike):
        raise JaxLLMError(f"prompts must be a file or a list, not {brief(prompts)}.")
    if not isinstance(output, str | os.PathLike):
        raise JaxLLMError(f"output must be the path of a file, not {brief(output)}.")
    given: Any = prompts
    file = Path(given) if isinstance(prompts, str | os.PathLike) else None
    records = hosts.from_first(lambda: read_prompt_file(file) if file else listed_records(given))
    with Job(model, records, Path(output), options, chat=chat, prompt_file=file) as job:
        if job.done < job.total:
            for _ in job.results(job.start(), progress=progress):
                pass
    return Path(output)


class Job:
    """Refuses whatever it can before the weights load. Entering it opens the output, and sets `done`."""

    def __init__(
        self,
        model: Location | LanguageModel,
        records: dict[str, Record],
        output: Path | None,
        options: Mapping[str, Any],
        *,
        chat: bool = False,
        token_ids: bool = False,
        prompt_file: Path | None = None,
    ) -> None:
        self._prompt_file = prompt_file
        self.total, self.done = len(records), 0
        self._records, self._output, self._chat, self._token_ids = records, output, chat, token_ids
        self._sampling = {name: value for name, value in options.items() if value is not None}
        self._loading, self._for_chats, pictures = map(self._split_off, (_LOADING, CHAT_FIELDS, MEDIA_KEYS))
        self._for_chats = json.loads(as_json(self._for_chats))
        self._file: ResultFile | None = None
        self._closing = ExitStack()
        self._common = SamplingOptions().merged(self._sampling)
        # Finished lines take their seeds too, so that a resumed job deals out the same.
        drawn = drawn_seed()
        self._seeds = SharedSeed(drawn if self._common.seed is None else self._common.seed)
        with hosts.together():
            for where, record in records.items() if token_ids else ():
                with blaming(where):
                    read_prompt(record, chat=chat, token_ids=True)
            self._model: Any  # a LanguageModel, or the source of one
            if not isinstance(model, LanguageModel):
                self._name = str(model)
                self._model, self._builder = open_model(model, self._loading)
            elif self._loading:
                raise JaxLLMError(f"{min(self._loading)} is an option of load, and this model is loaded already.")
            else:
                self._name, self._model, self._builder = "in memory", model, model._builder
            media = self._builder.read_media(*map(pictures.get, MEDIA_KEYS))
            self._requests = {where: self._request(where, record, media) for where, record in records.items()}

    def __enter__(self) -> "Job":
        settings = self._settings(self._output) if self._output else None
        with hosts.together():
            if self._output and settings and hosts.is_first():
                results = open_results(self._output, self._records, settings, self._prompt_file)
                self._file = self._closing.enter_context(results)
        self.done = hosts.gather(self._file.done if self._file else 0)[0]
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def start(self) -> Engine:
        """Loads the model, if that is still to do, with no more cache or programs than the prompts need."""
        if isinstance(self._model, LanguageModel):
            return self._model._engine
        requests = dict(islice(self._requests.items(), self.done, None))
        rows = sum(request.options.rows for request in requests.values())
        few: dict[str, Any] = {"max_batch_size": rows} if rows < MODEST_SLOTS else {}
        engine = load(self._model, **few | self._loading)._engine
        engine.warms_up = False
        for where, request in requests.items():
            with blaming(where):
                engine.builder.check_fits(request)
        return engine

    def results(
        self, engine: Engine, *, progress: bool, watch: Callable[[Record, SequenceGroup], None] | None = None
    ) -> Iterator[tuple[dict[str, Any], SequenceGroup]]:
        """Gives each result in turn, once it is written. `watch` may follow a request while it runs."""
        shown = progress and hosts.is_first()
        records = islice(self._records.items(), self.done, None)
        with progress_bar("Generating", self.total, "prompts", shown=shown, done=self.done) as advance:
            for (where, record), group in zip(records, self._started(engine), strict=True):
                with blaming(where):
                    if watch:
                        watch(record, group)
                    result = result_of(record, engine.result(group))
                if self._file:
                    self._file.append(result)
                yield result, group
                advance(1)

    def _started(self, engine: Engine) -> Iterator[SequenceGroup]:
        requests = list(self._requests.values())
        at_once = _QUEUED // max(request.options.rows for request in requests)
        for start in range(self.done, self.total, at_once):
            queued = requests[start : start + at_once]
            check_alike(queued)
            with hosts.together():  # a grammar that has left the cache is compiled again, under a time limit
                groups = [SequenceGroup(request, engine.builder) for request in queued]
            with engine.running(groups):
                yield from groups

    def _split_off(self, names: Collection[str]) -> dict[str, Any]:
        return {name: self._sampling.pop(name) for name in list(self._sampling) if name in names}

    def _request(self, where: str, record: Record, media: Media) -> Request:
        """The record gains all else that makes its prompt, so that a result is not kept once any of that changes."""
        builder = self._builder
        with blaming(where):
            record |= with_common_fields(record, self._for_chats)
            if isinstance(record.get("prompt"), str) and not (builder.tokenizer or self._token_ids):
                raise JaxLLMError(f"The model {NO_TOKENIZER}. Give ids, with --token-ids on the command line.")
            prompt = encode_record(record, builder, media, chat=self._chat, token_ids=self._token_ids)
            if prompt.images:
                record["picture_digests"] = [f"{image.digest:x}" for _, image in prompt.images]
            common = self._sampling | {"seed": None}  # which `_seeds` deals out
            return builder.prepare(prompt, on_top_of(common, own_options(record)), self._seeds)

    def _settings(self, output: Path) -> Settings:
        given = {"json_schema" if name == "response_format" else name for name in self._sampling}
        sampling = self._common.model_dump(mode="json", include=given)
        own = (self._builder.max_length, self._chat, self._token_ids)
        has_images = any(request.prompt.images for request in self._requests.values())
        if not isinstance(self._model, LanguageModel):
            return Settings(self._name, self._model.origin, *own, self._loading, sampling, has_images, {}, None)
        model, origin, sight = self._model.model, self._model._origin, self._builder.sight
        loading = {
            "dtype": model.dtype,
            "kv_dtype": "int8" if model.storage.int8_cache else None,
            "image_tokens": sight and sight.image_tokens,
        }
        held = held_checksums(model, origin, self._builder)
        old = old_checksum(model, origin) if hosts.from_first(lambda: begins_in_old_format(output)) else None
        return Settings(self._name, origin, *own, loading, sampling, has_images, held, old)
