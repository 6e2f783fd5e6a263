"""Text to ids and back, for either kind of tokenizer file."""

import copy
import json
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from typing import Annotated, Any

from etils.epath import Path
from pydantic import BaseModel, BeforeValidator, Field

from checkpoints_convert.errors import some_of
from jaxllm.errors import JaxLLMError, validated
from jaxllm.files import read_json, scratch_folder
from jaxllm.text import first_release
from jaxllm.text.added_tokens import is_marker, read_added_tokens, role_markers, token_texts
from jaxllm.text.chat_template import ChatTemplate
from jaxllm.text.chats import Chat, Messages, read_chat
from jaxllm.text.codec import Codec, JsonCodec
from jaxllm.text.guard import Guard, any_of
from jaxllm.text.jsonl_codec import JsonlCodec
from jaxllm.text.template_files import DEFAULT, TOOL_USE, find_templates
from jaxllm.text.template_traits import Traits

NO_TOKENIZER = "has no tokenizer.json or tokenizer.jsonl (a SentencePiece tokenizer.model is not read)"
_FURTHER_TOKENS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
_KEPT_TEMPLATES = 256  # one for each value of the variables that a template needs
_KEPT_VARIABLES_LENGTH = 2**12  # characters

Token = Annotated[str | None, BeforeValidator(lambda token: token.get("content") if isinstance(token, dict) else token)]
_RunLength = Annotated[int, Field(gt=0, le=2**12)]


class _Config(BaseModel, extra="allow"):
    bos_token: Token = None
    eos_token: Token = None
    pad_token: Token = None
    unk_token: Token = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    chat_template: str | list[dict[str, str]] | None = None
    break_around_repeated_chars_threshold: _RunLength | None = None
    break_around_consecutive_spaces_threshold: _RunLength | None = None

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens that a template knows by name, such as `eos_token`."""
        values = dict(self)
        named = {name: value for name, value in values.items() if name.endswith("_token")}
        for key in _FURTHER_TOKENS:
            named |= values[key] if isinstance(values.get(key), dict) else {}
        return {name: text for name, value in named.items() for text in token_texts([value])}

    @property
    def unnamed_tokens(self) -> list[str]:
        lists = (value for name, value in self if name in _FURTHER_TOKENS and isinstance(value, list))
        return [text for listed in lists for text in token_texts(listed)]


class Tokenizer:
    """`vocab_size`, `bos_id`, `eos_id`, `chat_template`, `encode`, `decode` and `encode_chat` are public."""

    def __init__(self, codec: Codec, config: _Config, templates: Mapping[str, str]) -> None:
        self.vocab_size = codec.vocab_size
        self.chat_template = templates.get(DEFAULT)
        self.bos_id = codec.token_id(config.bos_token) if config.bos_token else None
        self.eos_id = codec.token_id(config.eos_token) if config.eos_token else None
        self.pad_id = codec.token_id(config.pad_token) if config.pad_token else None
        self.codec = codec
        self.guard = Guard(codec.special_tokens)
        self.special_ids = frozenset(codec.special_tokens.values())
        self.named_tokens: dict[str, Any] = dict(config.named_tokens)
        if config.unnamed_tokens:
            self.named_tokens["additional_special_tokens"] = config.unnamed_tokens
        self._tool_template = templates.get(TOOL_USE)
        self._templates: dict[tuple[bool, bool, str, str], ChatTemplate] = {}
        # As in transformers, what tokenizer.json itself adds wins over the config's flags.
        self._own_prefix = codec.prefix or _added(config.add_bos_token, self.bos_id)
        self._prefix = self._own_prefix
        self._suffix = codec.suffix or _added(config.add_eos_token, self.eos_id)

    def for_model(self, *, needs_bos: bool) -> "Tokenizer":
        """A copy that opens every text with a BOS if the model needs one, and otherwise does as its files say."""
        tokenizer = copy.copy(self)
        tokenizer._prefix = self._own_prefix or _added(needs_bos, self.bos_id)
        return tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The text of a special token becomes that token. `add_special_tokens` adds BOS if the model uses one."""
        ids = self.codec.encode(_checked_text(text))
        return self._prefix + ids + self._suffix if add_special_tokens else ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        try:
            checked = [operator.index(id_) for id_ in ids]
        except TypeError:
            raise JaxLLMError("decode takes one sequence of integer token ids.") from None
        if bad := [id_ for id_ in checked if not 0 <= id_ < self.vocab_size]:
            raise JaxLLMError(f"Token id {bad[0]} is out of range: the tokenizer has {self.vocab_size} ids, from 0.")
        if skip_special_tokens:
            checked = [id_ for id_ in checked if id_ not in self.special_ids]
        return self.codec.decode(checked)

    def token_bytes(self, id_: int) -> bytes:
        """Which may be part of a character. An id that only the model has gives none."""
        return self.codec.token_bytes(id_) if id_ < self.vocab_size else b""

    def fails_with_its_run(self, id_: int) -> bool:
        """Whether it is a byte that decodes to U+FFFD if the run of such bytes that it lies in is not all UTF-8."""
        return self.codec.fails_with_its_run(id_)

    def encode_prompt(self, text: str) -> list[int]:
        """Ids to generate from: a BOS is added only if the text does not bring its own, and no EOS."""
        return self.with_one_prefix(self.encode(text, add_special_tokens=False))

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True, **options: Any) -> list[int]:
        """Ids of a chat that is fitted to the template. A message cannot forge a turn, and nothing is dropped.

        The options are `tools`, `documents`, `chat_template_kwargs` and `continue_final_message`.
        """
        continues = bool(options.pop("continue_final_message", False))
        chat = read_chat(messages, **options)
        return self.encode_read_chat(chat, add_generation_prompt and not continues, continues=continues)

    def encode_read_chat(
        self,
        chat: Chat,
        add_generation_prompt: bool = True,
        encode: Callable[[str], list[int]] | None = None,
        *,
        continues: bool = False,
    ) -> list[int]:
        """`encode` stands for `encode_rendered`. It can refuse a long text before the checks render the chat again."""
        template = self.template_for(chat)
        chat = template.prepared(chat)
        text = template.render_unfinished(*chat) if continues else template.render(*chat, prompt=add_generation_prompt)
        ids = (encode or self.encode_rendered)(text)
        template.check_is_shown(chat, prompt=add_generation_prompt)
        template.check_forges_no_turn(chat, prompt=add_generation_prompt)
        if template.unread(chat):  # it has no name of the user's, since Python keeps each warning that it has shown
            warnings.warn("The chat template never reads one of the chat_template_kwargs.", stacklevel=1)
        return self.with_one_prefix(ids)

    def encode_rendered(self, text: str) -> list[int]:
        """Ids of text that a template wrote, or of a part of it, with no BOS added."""
        if self.guard.mark not in _checked_text(text):
            return self.codec.encode(text)
        return self.codec.encode_parts(self.guard.parts(text))

    def encode_answers(
        self, messages: Messages, end_id: int | None, variables: Mapping[str, Any]
    ) -> tuple[list[int], list[bool]]:
        """Ids of a finished chat, and which of them the first release trained. New runs do not use this."""
        return first_release.encode_answers(self, messages, end_id, variables)

    @cached_property
    def marker_ids(self) -> frozenset[int]:
        return frozenset(id_ for text, id_ in self.codec.whole_tokens.items() if is_marker(text))

    @cached_property
    def whole_tokens(self) -> re.Pattern[str]:
        """Finds the special and added tokens, of which a checkpoint may have thousands."""
        return any_of(text for text in self.codec.whole_tokens if text.strip())

    @property
    def reads_clock(self) -> bool:
        return any("strftime_now" in (source or "") for source in (self.chat_template, self._tool_template))

    def template_for(self, chat: Chat, *, fits: bool = True) -> ChatTemplate:
        """A template that cannot do without some of the chat's variables gets them in its trial chats too."""
        has_tools = chat.variables["tools"] is not None
        template = self.template(has_tools=has_tools, fits=fits)
        kwargs = {name: value for name, value in chat.variables.items() if name not in ("tools", "documents")}
        if fits and kwargs and template.traits.needs_variables:
            return self.template(has_tools=has_tools, needed=self.guard.hidden(kwargs))
        return template

    def template(self, *, has_tools: bool, fits: bool = True, needed: Mapping[str, Any] | None = None) -> ChatTemplate:
        source = self._tool_template if has_tools and self._tool_template else self.chat_template
        if source is None:
            raise JaxLLMError(
                "This checkpoint has no chat template, so it takes plain prompts and not messages. "
                "`jaxllm train --chat-template FILE` can give it one."
            )
        key = (has_tools, fits, source, json.dumps(needed))
        if (template := self._templates.get(key)) is None:
            traits = Traits(source, self.named_tokens, self.guard, needed or {})
            template = ChatTemplate(traits, self.codec.whole_tokens, has_tools=has_tools, fits=fits)
            if len(self._templates) >= _KEPT_TEMPLATES:
                self._templates.clear()
            if len(key[-1]) <= _KEPT_VARIABLES_LENGTH:
                self._templates[key] = template
        return template

    def reads_like(self, other: "Tokenizer", ids: list[int]) -> bool:
        known = [id_ for id_ in ids if id_ < self.vocab_size]
        return self.vocab_size == other.vocab_size and self.decode(known) == other.decode(known)

    def with_one_prefix(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids


def read_tokenizer(folder: Path, *, with_added: bool = True) -> Tokenizer | None:
    """The folder's tokenizer, if it has one. The first release read it without the tokens that other files add."""
    values = read_tokenizer_config(folder)
    config = validated(_Config, values, str(folder / "tokenizer_config.json"))
    jsonl, plain = folder / "tokenizer.jsonl", folder / "tokenizer.json"
    if not (jsonl.is_file() or plain.is_file()):
        return None
    special = {*config.named_tokens.values(), *config.unnamed_tokens}
    added = read_added_tokens(folder, values, special) if with_added else {}
    templates = find_templates(folder, config.chat_template)
    codec: Codec
    if jsonl.is_file():  # the publisher's own file wins: a tokenizer.json beside it is someone's approximation
        runs = config.break_around_repeated_chars_threshold, config.break_around_consecutive_spaces_threshold
        codec = JsonlCodec(jsonl, *runs, added)
    else:
        codec = JsonCodec(plain, added)
        if with_added:  # some files leave these ordinary, and a message could then forge a turn
            codec.make_special(role_markers(codec.whole_tokens, templates.values()))
    if unknown := [
        text for text in (config.eos_token, *config.unnamed_tokens) if text and codec.token_id(text) is None
    ]:
        warnings.warn(f"No file in {folder} gives an id to {some_of(unknown)}, which stays text.", stacklevel=2)
    model_config = read_json(folder / "config.json", optional=True)
    return Tokenizer(codec, config, templates).for_model(needs_bos=needs_bos(model_config))


def needs_bos(model_config: Mapping[str, Any]) -> bool:
    """The tokenizers of Gemma 4's -it models leave the BOS to the chat template, but plain text needs it too."""
    return model_config.get("model_type") in ("gemma4", "gemma4_text")


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    older = read_json(folder / "special_tokens_map.json", optional=True)
    return older | read_json(folder / "tokenizer_config.json", optional=True)


@cache
def byte_tokenizer_folder() -> Path:
    """A tokenizer of UTF-8 bytes alone, in PLaMo's format and with its first ids, for a model that has none."""
    folder = scratch_folder()
    rows = [[f"<|plamo:{name}|>", 0.0, "CONTROL"] for name in ("unk", "bos", "eos", "pad")]
    rows += [[f"<0x{byte:02X}>", 0.0, "BYTE"] for byte in range(256)]
    (folder / "tokenizer.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {"add_bos_token": True, "bos_token": rows[1][0], "eos_token": rows[1][0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def _added(wanted: bool | None, token_id: int | None) -> list[int]:
    return [token_id] if wanted and token_id is not None else []


def _checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise JaxLLMError(f"Text must be a str, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise JaxLLMError(f"The text is not valid Unicode at character {error.start}. Was it read as UTF-8?") from None
    return text
