"""From data files to tokens, and to which of them are trained."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from etils.epath import Path
from jaxtyping import Bool, Int

from checkpoints_convert.paths import as_path
from jaxllm.checkpoints.manifest import MANIFEST_FILE
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.files import read_records
from jaxllm.inference.token_ids import check_vocabulary, integer_array
from jaxllm.text.tokenizer import NO_TOKENIZER, Tokenizer

_KINDS = ("text", "messages", "completion", "input_ids")
# Public chat data often repeats its first message as "prompt".
_GOES_WITH = {"prompt": ("completion", "messages"), "tools": ("messages",), "loss_mask": ("input_ids",)}
_IGNORED = -100  # in `labels`, as transformers has it


class Example(NamedTuple):
    where: str
    ids: Int[np.ndarray, " time"]
    trained: Bool[np.ndarray, " time"]


@dataclass(frozen=True)
class Reader:
    tokenizer: Tokenizer | None
    vocab_size: int
    end_id: int | None  # closes a document or a completion
    length: int  # of a row

    def read(self, locations: list[str]) -> tuple[list[Example], list[str]]:
        """Examples that each fit a row, and a line of report for each thing done to others."""
        examples, counts, firsts = [], Counter[str](), dict[str, str]()
        for where, record in _records(locations):
            with blaming(where):
                ids, trained = self._tokens(record)
                check_vocabulary(np.array(ids), self.vocab_size)
            whole = Example(where, np.array(ids, np.int32), np.array(trained, bool) & (np.arange(len(ids)) > 0))
            pieces, fate = [whole], None
            if not whole.trained.any():
                pieces, fate = [], "skipped, having nothing to train on"
            elif len(ids) > self.length and not all(trained):  # half an answer, or one without its question, misleads
                pieces, fate = [], f"skipped, being longer than seq_length {self.length}"
            elif len(ids) > self.length:
                pieces, fate = list(self._split(whole)), f"split, being longer than seq_length {self.length}"
            examples += pieces
            if fate:
                counts[fate] += 1
                firsts.setdefault(fate, where)
        report = [f"{count} of the examples {fate} (first: {firsts[fate]})." for fate, count in counts.items()]
        if not examples:
            raise JaxLLMError(" ".join([f"{', '.join(locations)} has no target to train on.", *report]))
        return examples, report

    def _split(self, whole: Example) -> Iterator[Example]:
        """Pieces overlap by a token, so that every token is still predicted."""
        for start in range(0, len(whole.ids) - 1, self.length - 1):
            ids = whole.ids[start : start + self.length]
            yield Example(whole.where, ids, np.arange(len(ids)) > 0)

    def _tokens(self, record: dict[str, Any]) -> tuple[list[int], list[bool]]:
        kinds = [kind for kind in _KINDS if record.get(kind) is not None]
        if len(kinds) != 1:
            found = ", ".join(f"{json.dumps(key)}{' (null)' * (record[key] is None)}" for key in record) or "no key"
            raise JaxLLMError(
                f'expected one of "text", "messages", "prompt" with "completion", and "input_ids". It has {found}.'
            )
        for key, owners in _GOES_WITH.items():
            if record.get(key) is not None and kinds[0] not in owners:
                raise JaxLLMError(f'"{key}" goes with "{owners[0]}", and would have no effect beside "{kinds[0]}".')
        if kinds == ["input_ids"]:
            return self._given_ids(record)
        if not (tokenizer := self.tokenizer):
            raise JaxLLMError(f'this is text, and the model {NO_TOKENIZER}. Give "input_ids".')
        if kinds == ["messages"]:
            extras = {key: record[key] for key in ("tools", "documents") if record.get(key)}
            return tokenizer.encode_answers(record["messages"], self.end_id, extras)
        for key in ("text",) if kinds == ["text"] else ("prompt", "completion"):
            if not isinstance(record.get(key), str):
                raise JaxLLMError(f'"{key}" must be text, not {record.get(key)!r:.60}.')
        if kinds == ["text"]:
            prompt, ids = [], tokenizer.encode_prompt(record["text"]) if record["text"] else []
        else:
            # The prompt keeps the tokens that it has when it is given alone, as it will be.
            prompt = tokenizer.encode_prompt(record["prompt"])
            ids = tokenizer.encode_prompt(record["prompt"] + record["completion"])
            if ids[: len(prompt)] != prompt:
                ids = prompt + tokenizer.encode(record["completion"], add_special_tokens=False)
        if len(ids) > len(prompt) and self.end_id is not None and ids[-1] != self.end_id:
            ids = [*ids, self.end_id]
        return ids, [at >= len(prompt) for at in range(len(ids))]

    def _given_ids(self, record: dict[str, Any]) -> tuple[list[int], list[bool]]:
        ids = integer_array(record["input_ids"], '"input_ids"', ("time",))
        trained = np.ones(len(ids), bool)
        for key, on, off in (("labels", ids, _IGNORED), ("loss_mask", 1, 0), ("attention_mask", 1, 1)):
            if (given := record.get(key)) is not None:
                values = np.array(given, object) if isinstance(given, list) else np.empty(0)
                if values.shape != ids.shape or not ((values == on) | (values == off)).all():
                    allowed = {"labels": "that id or -100", "loss_mask": "0 or 1"}.get(key, "1, so remove the padding")
                    raise JaxLLMError(f'"{key}" must have an entry for each id, which is {allowed}.')
                trained &= values == on
        return ids.tolist(), trained.tolist()


def _records(locations: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for location in locations:
        with as_refusals(f"read {location}"):
            paths = list(_files(as_path(location)))
        for path in paths:
            yield from read_records(path)


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith(".") and not (child / MANIFEST_FILE).exists():  # such as this run's own folder
            yield from _files(child)
