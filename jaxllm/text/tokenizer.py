"""Text to ids and back, for either kind of tokenizer file."""

import operator
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from etils.epath import Path
from pydantic import BaseModel, BeforeValidator, PositiveInt

from jaxllm.errors import JaxLLMError, validated
from jaxllm.files import read_json
from jaxllm.text.chat_template import Messages, checked_messages, find_template, render
from jaxllm.text.codec import Codec, JsonCodec
from jaxllm.text.jsonl_codec import JsonlCodec

NO_TOKENIZER = "has no tokenizer.json or tokenizer.jsonl (a SentencePiece tokenizer.model is not read)"

Token = Annotated[str | None, BeforeValidator(lambda token: token.get("content") if isinstance(token, dict) else token)]


class _Config(BaseModel):
    bos_token: Token = None
    eos_token: Token = None
    pad_token: Token = None
    unk_token: Token = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    chat_template: str | list[dict[str, str]] | None = None
    break_around_repeated_chars_threshold: PositiveInt | None = None
    break_around_consecutive_spaces_threshold: PositiveInt | None = None


class Tokenizer:
    def __init__(self, codec: Codec, config: _Config, chat_template: str | None) -> None:
        self.vocab_size = codec.vocab_size
        self.chat_template = chat_template
        self.bos_id = codec.token_id(config.bos_token) if config.bos_token else None
        self.eos_id = codec.token_id(config.eos_token) if config.eos_token else None
        self._codec = codec
        self._named_tokens = config.model_dump(
            include={"bos_token", "eos_token", "pad_token", "unk_token"}, exclude_none=True
        )
        # As in transformers, what tokenizer.json itself adds wins over the config's flags.
        self._prefix = codec.prefix or _added(config.add_bos_token, self.bos_id)
        self._suffix = codec.suffix or _added(config.add_eos_token, self.eos_id)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The text of a special token becomes that token. `add_special_tokens` adds BOS if the checkpoint does."""
        ids = self._codec.encode(_checked_text(text))
        return self._prefix + ids + self._suffix if add_special_tokens else ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        try:
            checked = [operator.index(id_) for id_ in ids]
        except TypeError:
            raise JaxLLMError("decode takes one sequence of integer token ids.") from None
        if bad := [id_ for id_ in checked if not 0 <= id_ < self.vocab_size]:
            raise JaxLLMError(f"Token id {bad[0]} is out of range: the tokenizer has {self.vocab_size} ids, from 0.")
        if skip_special_tokens:
            special = set(self._codec.special_tokens.values())
            checked = [id_ for id_ in checked if id_ not in special]
        return self._codec.decode(checked)

    def encode_prompt(self, text: str) -> list[int]:
        """Ids to generate from: a BOS is added only if the text does not bring its own, and no EOS."""
        return self._with_one_prefix(self.encode(text, add_special_tokens=False))

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True) -> list[int]:
        """Ids of a rendered chat. Only the template makes special tokens, so a message cannot forge a turn."""
        if self.chat_template is None:
            raise JaxLLMError("This checkpoint has no chat template. Use generate with a plain prompt instead.")
        special = self._codec.special_tokens
        pattern = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")
        # A mark inside each special token's text carries it through the template unrecognised.
        mark = secrets.token_hex(16)
        variables = {"add_generation_prompt": add_generation_prompt, **self._named_tokens}
        text = render(self.chat_template, _marked(checked_messages(messages), pattern, mark), variables)
        if mark not in _checked_text(text):
            return self.encode_prompt(text)
        ids = []
        for part in pattern.split(text):
            ids += (
                [special[part]] if part in special else self._codec.encode(part.replace(mark, ""), match_special=False)
            )
        return self._with_one_prefix(ids)

    def _with_one_prefix(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """The folder's tokenizer, if it has one."""
    path = folder / "tokenizer_config.json"
    values = read_json(folder / "special_tokens_map.json", optional=True) | read_json(path, optional=True)
    config = validated(_Config, values, str(path))
    codec: Codec
    # The publisher's own file wins: a tokenizer.json beside it is someone's approximation.
    if (jsonl := folder / "tokenizer.jsonl").is_file():
        codec = JsonlCodec(
            jsonl,
            config.break_around_repeated_chars_threshold,
            config.break_around_consecutive_spaces_threshold,
        )
    elif (folder / "tokenizer.json").is_file():
        codec = JsonCodec(folder / "tokenizer.json")
    else:
        return None
    return Tokenizer(codec, config, find_template(folder, config.chat_template))


def _added(wanted: bool | None, token_id: int | None) -> list[int]:
    return [token_id] if wanted and token_id is not None else []


def _marked(value: Any, pattern: re.Pattern[str], mark: str) -> Any:
    if isinstance(value, str):
        return pattern.sub(lambda match: match[0][0] + mark + match[0][1:], value)
    if isinstance(value, Mapping):
        return {_marked(key, pattern, mark): _marked(item, pattern, mark) for key, item in value.items()}
    return [_marked(item, pattern, mark) for item in value] if isinstance(value, list | tuple) else value


def _checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise JaxLLMError(f"Text must be a str, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise JaxLLMError(f"The text is not valid Unicode at character {error.start}. Was it read as UTF-8?") from None
    return text
