"""What a tokenizer file must provide, and `tokenizer.json` through the `tokenizers` library."""

import json
import re
from collections.abc import Sequence, Set
from functools import cached_property
from typing import Any, Protocol

import tokenizers
from etils.epath import Path

from jaxllm.errors import JaxLLMError
from jaxllm.files import read_text
from jaxllm.limits import MAX_VOCABULARY
from jaxllm.text.added_tokens import AddedTokens, that_fit, with_added_tokens
from jaxllm.text.guard import secret_word

_COMPILES = hasattr(tokenizers, "CompiledTokenizer")
# Byte-level BPE spells a visible Latin-1 byte as itself, and the others, in order, as the characters from 256.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(256 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte): byte for byte in range(256)}
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")


class Codec(Protocol):
    vocab_size: int
    own_size: int  # without the tokens that other files add
    special_tokens: dict[str, int]
    whole_tokens: dict[str, int]  # the special ones, and those that were added to the vocabulary
    added: AddedTokens  # those that other files list, as far as they fit this one
    prefix: list[int]  # the ids that the file itself puts around a text
    suffix: list[int]

    def encode(self, text: str) -> list[int]: ...

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        """An integer is a special token. In the text between them, nothing becomes one."""

    def decode(self, ids: list[int]) -> str: ...

    def token_id(self, token: str) -> int | None: ...

    def token_bytes(self, id_: int) -> bytes: ...

    def fails_with_its_run(self, id_: int) -> bool: ...


class JsonCodec:
    """Works with `tokenizers` 1, and with the 0.x that transformers still requires."""

    def __init__(self, path: Path, added: AddedTokens) -> None:
        self._path = path
        self._text = read_text(path)
        self._load()
        self.own_size = self.vocab_size
        self.added = that_fit(added, self.token_id, self.vocab_size, path)
        known = {token: self.special_tokens if token.special else self.whole_tokens for token in self.added.values()}
        if lacking := {id_: token for id_, token in self.added.items() if token.content not in known[token]}:
            self._text = json.dumps(with_added_tokens(json.loads(self._text), lacking))
            self._load()
        own, whole = self.encode("a"), self._tokenizer.encode("a").ids
        self._letter = own
        start = next(at for at in reversed(range(len(whole) + 1)) if whole[at : at + len(own)] == own)
        self.prefix, self.suffix = whole[:start], whole[start + len(own) :]

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        """They are encoded as one text, since a tokenizer may add or strip a space next to a special token."""
        tokenizer, aliases, real_ids = self._aliased
        text = "".join(aliases[part] if isinstance(part, int) else part for part in parts)
        options = {"encode_special_tokens": True} if _COMPILES else {}
        return [real_ids.get(id_, id_) for id_ in tokenizer.encode(text, add_special_tokens=False, **options).ids]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def token_bytes(self, id_: int) -> bytes:
        # After another token, since some tokenizers drop a text's first space.
        text = self.decode([*self._letter, id_]).removeprefix(self.decode(self._letter))
        if "\ufffd" not in text or "\ufffd" in (piece := self._tokenizer.id_to_token(id_)):
            return text.encode()
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return bytes(_BYTE_OF[letter] for letter in piece) if set(piece) <= _BYTE_OF.keys() else text.encode()

    def fails_with_its_run(self, id_: int) -> bool:
        return bool(_BYTE_PIECE.fullmatch(self._tokenizer.id_to_token(id_) or ""))

    def make_special(self, tokens: Set[str]) -> None:
        """They must be among the added tokens."""
        if tokens - self.special_tokens.keys():
            contents = json.loads(self._text)
            for entry in contents["added_tokens"]:
                if entry["content"] in tokens:
                    entry["special"] = True
            self._text = json.dumps(contents)
            self._load()

    def _load(self) -> None:
        self._tokenizer = self._parsed(self._text)
        self.vocab_size = max(self._tokenizer.get_vocab().values(), default=-1) + 1
        if not 0 < self.vocab_size <= MAX_VOCABULARY:
            raise JaxLLMError(
                f"{self._path}: vocab spans {self.vocab_size:,} ids, and must span 1 to {MAX_VOCABULARY:,}."
            )
        added = self._tokenizer.added_tokens if _COMPILES else self._tokenizer.get_added_tokens_decoder()
        self.whole_tokens = {token.content: id_ for id_, token in added.items()}
        self.special_tokens = {token.content: id_ for id_, token in added.items() if token.special}

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, str], dict[int, int]]:
        """A tokenizer that knows each special token only by a secret alias, the aliases, and the ids behind theirs."""
        contents, secret = json.loads(self._text), secret_word()
        aliases = {id_: f"{secret}x{id_}x" for id_ in self.special_tokens.values()}
        entries = contents["added_tokens"] = contents.get("added_tokens") or []
        special = [entry for entry in entries if entry["content"] in self.special_tokens]
        for number, entry in enumerate(special, self.vocab_size):
            entries.append(
                entry | {"id": number, "content": aliases[self.special_tokens[entry["content"]]], "special": False}
            )
        tokenizer = self._parsed(json.dumps(contents))
        if not _COMPILES:
            tokenizer.encode_special_tokens = True
        return tokenizer, aliases, {tokenizer.token_to_id(alias): id_ for id_, alias in aliases.items()}

    def _parsed(self, text: str) -> Any:
        # Files saved after training often still hold truncation and padding, which would silently change a prompt.
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(text)
            if _COMPILES:
                tokenizer.truncation = tokenizer.padding = None
                return tokenizer.compile()
        except Exception as error:  # the library raises nothing narrower
            raise JaxLLMError(f"{self._path} is not a valid tokenizer: {error}.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
