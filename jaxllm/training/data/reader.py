"""From a record of any layout to its examples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxllm.errors import JaxLLMError
from jaxllm.model.token_ids import check_vocabulary
from jaxllm.text.chats import chat_arguments, read_chat, read_template_kwargs
from jaxllm.text.cuts import Block, continued, in_blocks
from jaxllm.text.tokenizer import NO_TOKENIZER, Tokenizer
from jaxllm.training.data import layouts
from jaxllm.training.data.chat_examples import chat_examples
from jaxllm.training.data.examples import Example, Reading
from jaxllm.training.data.layouts import Record
from jaxllm.training.data.token_rows import token_examples

_AS_CHAT = (
    'have "text" too, and are trained as chats of their "instruction"; --text-field text would train that instead'
)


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
    pad_id: int | None = None  # the config's, which serves if the tokenizer names none
    old_csv: bool = False  # for a run of data version 2
    # Runs that began before data version 3 have none of these, and must keep their tokens.
    needs_bos: bool = False  # even if the tokenizer's files add none
    strict_chats: bool = True  # fits a chat to its template, and refuses a forged turn or a dropped part
    group_chats: bool = True  # holds out all of a chat's examples, or none


class Reader:
    def __init__(self, tokenizer: Tokenizer | None, rules: Rules) -> None:
        self.tokenizer = tokenizer.for_model(needs_bos=rules.needs_bos) if tokenizer else None
        self.rules = rules

    def read(self, given: Record | str) -> Reading:
        reading = self._read(given)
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

    def _read(self, given: Record | str) -> Reading:
        record = layouts.tidied(given, self.rules.text_field)
        if self.rules.text_field:
            return self._document(layouts.text_of(record, self.rules.text_field))
        kind, record = layouts.recognised(record, has_template=bool(self.tokenizer and self.tokenizer.chat_template))
        if kind == "input_ids":
            return token_examples(record, self.tokenizer, self.rules.pad_id, self.rules.end_id)
        if kind == "text":
            return self._document(layouts.text_of(record, kind))
        if (chat := layouts.as_chat(kind, record)) is None:
            return self._completion(layouts.text_of(record, "prompt"), layouts.text_of(record, kind))
        reading = self._chat(*chat, record)
        if kind == "instruction" and "text" in record:
            reading.notes.add(_AS_CHAT)
        return reading

    def _document(self, text: str) -> Reading:
        ids = np.concatenate([self.block_ids(block) for block in self.blocks([text])])
        return Reading([Example(ids, np.ones(len(ids), bool))])

    def _completion(self, prompt: str, completion: str) -> Reading:
        """The prompt keeps the ids that it has when it is given alone, as it will be."""
        tokenizer = self._need_tokenizer()
        own, said = continued(prompt, completion, self._encode, tokenizer.codec.decode)
        ids = tokenizer.with_one_prefix(own + said)
        example = Example.of(self._closed(ids) if said else ids, trained_from=len(ids) - len(said))
        visible = len(said)
        while visible and tokenizer.token_bytes(said[visible - 1]).isspace():
            visible -= 1
        last = said[max(visible - 1, 0) : visible]
        stops: set[int | str] = {*tokenizer.marker_ids.intersection(last)}
        stops |= set() if self.rules.end_id is None else {self.rules.end_id}
        inner_ids = {*tokenizer.marker_ids.intersection(said[: visible - len(last)])} - {self.rules.end_id}
        return Reading([example], stops=stops, inner_ids=inner_ids)

    def _chat(self, messages: Any, trained: int | None, record: Record) -> Reading:
        """If `trained` is given, only that many of the last messages can be."""
        if record.get("continue_final_message"):
            raise JaxLLMError('"continue_final_message" would change the targets, and is not supported. Remove it.')
        messages, arguments = chat_arguments(messages, record)
        common = read_template_kwargs(self.rules.chat_template_kwargs)
        arguments["chat_template_kwargs"] = common | arguments["chat_template_kwargs"]
        if not self.rules.strict_chats and isinstance(messages, list):  # a refusal then took the content's place
            messages = [x | {"content": ""} if isinstance(x, dict) and x.get("refusal") else x for x in messages]
        chat, rules = read_chat(messages, keeps_call_keys=not self.rules.strict_chats, **arguments), self.rules
        first = 0 if trained is None else len(chat.messages) - trained
        return chat_examples(
            self._need_tokenizer(),
            chat,
            first_trained=first,
            end_id=rules.end_id,
            limit=rules.limit,
            date=rules.date,
            strict=rules.strict_chats,
        )

    def _closed(self, ids: list[int]) -> list[int]:
        return ids if self.rules.end_id in (None, ids[-1]) else [*ids, self.rules.end_id]

    def _encode(self, text: str) -> list[int]:
        return self._need_tokenizer().encode(text, add_special_tokens=False)

    def _need_tokenizer(self) -> Tokenizer:
        if not self.tokenizer:
            raise JaxLLMError(f'this is text, and the model {NO_TOKENIZER}. Give "input_ids".')
        return self.tokenizer
