"""The layouts that datasets have, and what each trains."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxllm.errors import JaxLLMError, brief
from jaxllm.files import parse_json_object
from jaxllm.inference.token_ids import check_vocabulary
from jaxllm.text.chats import CHAT_KEYS, chat_arguments, from_json_text, read_chat, read_template_kwargs
from jaxllm.text.cuts import Block, continued, in_blocks
from jaxllm.text.tokenizer import NO_TOKENIZER, Tokenizer
from jaxllm.training.data.chat_examples import chat_examples
from jaxllm.training.data.examples import Example, Reading
from jaxllm.training.data.records import SpreadsheetRow
from jaxllm.training.data.token_rows import MASK_KEYS, PACKING_KEYS, token_examples

_CHAT_KINDS = ("messages", "conversations", "conversation")
_KINDS = ("input_ids", "text", *_CHAT_KINDS, "completion", "instruction")
_EXPECTED = '"text", "messages", "conversations", "prompt" with "completion", "instruction" with "output", "input_ids"'
_OF_TOKENS = ("attention_mask", *MASK_KEYS, *PACKING_KEYS)
# Other trainers follow these, so they are no notes. Beside plain text, only the first kind has such a meaning.
_WEIGHTS = ("weight", "sample_weight", "loss_weight")
_UNFOLLOWED = ("chosen", "rejected", "rejected_response", "kto_tag", "completions", "train_on_input", "train_on_inputs")
_UNFOLLOWED_MASKS = ("loss_weights", "loss_scale", "mask", "shift_labels")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios", "pixel_values")

Record = dict[str, Any]


@dataclass(frozen=True)
class Rules:
    """All that decides a record's tokens, besides the tokenizer."""

    vocab_size: int
    end_id: int | None  # closes a document or a completion
    limit: int  # tokens; no run that uses these tokens has longer rows
    text_field: str | None = None
    chat_template_kwargs: str | None = None
    date: str | None = None  # for a template that writes today's
    encoding: str | None = None


@dataclass(frozen=True)
class Reader:
    tokenizer: Tokenizer | None
    rules: Rules

    def read(self, given: Record | str) -> Reading:
        reading = self._read(self._tidied(given))
        for example in reading.examples:
            check_vocabulary(example.ids, self.rules.vocab_size)
        return reading

    def blocks(self, pieces: Iterable[str]) -> Iterator[Block]:
        return in_blocks(pieces, self._encode)

    def block_ids(self, block: Block) -> np.ndarray:
        """The first block of a document gets its BOS, and the last its stop id."""
        tokenizer = self._need_tokenizer()
        if block.before:
            before, ids = continued(block.before, block.text, self._encode, tokenizer.codec.decode)
            alone = self._encode(block.before)
            if before != alone:  # no ids continue those of the last block, so a space may be added
                ids = self._encode(block.text)
        else:
            ids = tokenizer.encode_prompt(block.text) if block.text else []
        array = np.array(self._closed(ids) if block.is_last and ids else ids, np.int64)
        check_vocabulary(array, self.rules.vocab_size)
        return array

    def _tidied(self, given: Record | str) -> Record:
        """Null is no value. Nor is an empty cell, beside another layout's columns."""
        record = parse_json_object(given) if isinstance(given, str) else given
        if isinstance(record, SpreadsheetRow):
            record = {key if key == self.rules.text_field else key.lower(): cell for key, cell in record.items()}
            for key in ("prompt", "completion"):
                if record.get(key, "").startswith(('[{"role"', '[{"content"')):
                    record[key] = from_json_text(key, record[key])
        present = {key: value for key, value in record.items() if value is not None}
        filled = {key: value for key, value in present.items() if not (isinstance(value, str | list) and not value)}
        kind = self._kind(filled) or self._kind(present)
        if kind is None:
            found = ", ".join(f"{json.dumps(key)}{' (null)' * (record[key] is None)}" for key in record) or "no key"
            wanted = f'"{self.rules.text_field}"' if self.rules.text_field else f"one of {_EXPECTED}, or a --text-field"
            raise JaxLLMError(f"expected {wanted}. It has {found:.300}.")
        needed = {"completion": ("prompt",), "instruction": ("output",)}.get(kind, ())
        return filled | {key: present[key] for key in (kind, *needed) if key in present}

    def _kind(self, record: Record) -> str | None:
        if self.rules.text_field:
            return self.rules.text_field if self.rules.text_field in record else None
        kinds = [kind for kind in _KINDS if kind in record]
        if not record.keys() & {"output", "response"}:  # without its answer, an instruction is a note
            kinds = [kind for kind in kinds if kind != "instruction"]
        if "input_ids" in kinds:  # a tokenized table keeps the columns that it was made from
            return "input_ids"
        if kinds == ["text", "instruction"]:  # Alpaca's own files repeat each example as text
            return "instruction" if self.tokenizer and self.tokenizer.chat_template else "text"
        if len(kinds) > 1 and kinds[-1] == "instruction":
            kinds.pop()
        if len(kinds) > 1:
            raise JaxLLMError(f'it has "{kinds[0]}" and "{kinds[1]}", and must have only one of them.')
        return kinds[0] if kinds else "response" if record.keys() >= {"prompt", "response"} else None

    def _read(self, record: Record) -> Reading:
        kind = self._kind(record)
        assert kind
        if self.rules.text_field:
            return self._document(_text(record, kind))
        _refuse_unfollowed(record, kind)
        if kind == "input_ids":
            return token_examples(record, self.tokenizer)
        if kind == "text":
            _refuse_idle(record, kind, ("prompt", "tools", "functions", "chat_template_kwargs"))
            return self._document(_text(record, kind))
        if kind == "instruction":
            messages = _alpaca_messages(record)
            return self._chat(messages, record)
        if kind in _CHAT_KINDS:
            return self._chat(from_json_text(kind, record[kind]), record)
        prompt, completion = record.get("prompt"), record[kind]
        if isinstance(prompt, list) or isinstance(completion, list):
            answers = _as_messages(record, kind, "assistant")
            return self._chat(_as_messages(record, "prompt", "user") + answers, record, trained=len(answers))
        _refuse_idle(record, kind, [key for key in CHAT_KEYS if key != "documents"])
        return self._completion(_text(record, "prompt"), _text(record, kind))

    def _document(self, text: str) -> Reading:
        ids = np.concatenate([self.block_ids(block) for block in self.blocks([text])])
        return Reading([Example(ids, np.ones(len(ids), bool))])

    def _completion(self, prompt: str, completion: str) -> Reading:
        """The prompt keeps the ids that it has when it is given alone, as it will be."""
        tokenizer = self._need_tokenizer()
        own, said = continued(prompt, completion, self._encode, tokenizer.codec.decode)
        ids = tokenizer.with_one_prefix(own + said)
        example = Example.of(self._closed(ids) if said else ids, trained_from=len(ids) - len(said))
        return Reading([example], stops=set() if self.rules.end_id is None else {self.rules.end_id})

    def _chat(self, messages: Any, record: Record, trained: int | None = None) -> Reading:
        """If `trained` is given, only that many of the last messages can be."""
        messages, arguments = chat_arguments(messages, record)
        common = read_template_kwargs(self.rules.chat_template_kwargs)
        arguments["chat_template_kwargs"] = common | arguments["chat_template_kwargs"]
        chat, rules = read_chat(messages, **arguments), self.rules
        first = 0 if trained is None else len(chat.messages) - trained
        return chat_examples(
            self._need_tokenizer(), chat, first_trained=first, end_id=rules.end_id, limit=rules.limit, date=rules.date
        )

    def _closed(self, ids: list[int]) -> list[int]:
        return ids if self.rules.end_id in (None, ids[-1]) else [*ids, self.rules.end_id]

    def _encode(self, text: str) -> list[int]:
        return self._need_tokenizer().encode(text, add_special_tokens=False)

    def _need_tokenizer(self) -> Tokenizer:
        if not self.tokenizer:
            raise JaxLLMError(f'this is text, and the model {NO_TOKENIZER}. Give "input_ids".')
        return self.tokenizer


def _text(record: Record, key: str) -> str:
    if not isinstance(value := record.get(key), str):
        raise JaxLLMError(f'"{key}" must be text, not {brief(value)}.')
    return value


def _as_messages(record: Record, key: str, role: str) -> list[Any]:
    return record[key] if isinstance(record.get(key), list) else [{"role": role, "content": _text(record, key)}]


def _alpaca_messages(record: Record) -> list[Any]:
    """The user says the instruction and, after an empty line, its input. Dolly's files have other names for them."""
    history = from_json_text("history", record.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise JaxLLMError(f'"history" must be a list of [question, answer] pairs, not {brief(history)}.')
    asked = "\n\n".join(
        filter(None, (_text(record, key) for key in ("instruction", "input", "context") if key in record))
    )
    pairs = [*history, (asked, _text(record, "output" if "output" in record else "response"))]
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _refuse_idle(record: Record, kind: str, keys: Iterable[str]) -> None:
    for key in keys:
        if key in record:
            owner = '"completion"' if key == "prompt" else '"input_ids"' if key in _OF_TOKENS else "messages"
            raise JaxLLMError(f'"{key}" goes with {owner}, and would have no effect beside "{kind}".')


def _refuse_unfollowed(record: Record, kind: str) -> None:
    if kind != "input_ids":
        _refuse_idle(record, kind, _OF_TOKENS)
    unfollowed = [key for key in _WEIGHTS if record.get(key, 1) not in (1, "1", "1.0")]
    if kind != "text":
        unfollowed += [key for key in (*_UNFOLLOWED, *_UNFOLLOWED_MASKS, *_MEDIA) if record.get(key)]
        unfollowed += ["label"] * (str(record.get("label")).lower() == "false")  # which marks a bad answer
    if kind not in ("text", "input_ids") and isinstance(record.get("labels"), list):
        unfollowed += ["labels"] * all(isinstance(label, int) for label in record["labels"])
    if unfollowed:
        raise JaxLLMError(f'"{unfollowed[0]}" would change what is trained, and is not supported. Remove or rename it.')
