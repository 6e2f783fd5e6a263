"""What a tokenizer file must provide, and `tokenizer.json` through the `tokenizers` library."""

from functools import cached_property
from pathlib import Path
from typing import Protocol

import tokenizers

from jaxllm.errors import JaxLLMError
from jaxllm.files import read_text


class Codec(Protocol):
    vocab_size: int
    special_tokens: dict[str, int]
    prefix: list[int]  # the ids that the file itself puts around a text
    suffix: list[int]

    def encode(self, text: str, *, match_special: bool = True) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...

    def token_id(self, token: str) -> int | None: ...


class JsonCodec:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tokenizer = self._read()
        self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_tokens = {token.content: id_ for id_, token in added.items() if token.special}
        probe = self._tokenizer.encode("a")
        own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [len(probe)]
        self.prefix, self.suffix = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

    def encode(self, text: str, *, match_special: bool = True) -> list[int]:
        tokenizer = self._tokenizer if match_special else self._literal
        return tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        tokenizer = self._read()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _read(self) -> tokenizers.Tokenizer:
        text = read_text(self._path)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise JaxLLMError(f"{self._path} is not a valid tokenizer: {error}.") from None
        # Files saved after training often still hold these, which would silently cut or pad a prompt.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
