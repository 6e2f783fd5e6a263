"""Tokens that a fine-tune added outside the tokenizer's own file, in tokenizer_config.json or added_tokens.json."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any

from etils.epath import Path
from pydantic import BaseModel, Field, NonNegativeInt, RootModel

from checkpoints_convert.errors import some_of
from jaxllm.errors import validated
from jaxllm.files import read_json

_ROLE = re.compile(r"\b(system|user|assistant|tool.outputs?)\b", re.IGNORECASE)


class AddedToken(BaseModel, frozen=True):
    """It is found in a text before the rest is divided. The fields are those of the `tokenizers` library."""

    content: Annotated[str, Field(min_length=1)]
    special: bool = False
    lstrip: bool = False  # whether it takes the whitespace before it
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


AddedTokens = dict[int, AddedToken]  # by id


class _Config(BaseModel):
    added_tokens_decoder: dict[NonNegativeInt, AddedToken] | None = None


def read_added_tokens(folder: Path, config: Mapping[str, Any], special: Collection[str]) -> AddedTokens:
    """`special` holds the tokens that the config names, which are special wherever they are listed."""
    older = folder / "added_tokens.json"
    ids = validated(RootModel[dict[str, NonNegativeInt]], read_json(older, optional=True), str(older)).root
    tokens = {id_: AddedToken(content=text) for text, id_ in ids.items() if text}
    tokens |= validated(_Config, config, str(folder / "tokenizer_config.json")).added_tokens_decoder or {}
    return {id_: x.model_copy(update={"special": x.special or x.content in special}) for id_, x in tokens.items()}


def that_fit(tokens: AddedTokens, token_id: Callable[[str], int | None], vocab_size: int, where: Path) -> AddedTokens:
    """Those that have the same id in the tokenizer's file, or whose ids follow its last one."""
    fitting, unfit = {}, []
    new: set[str] = set()
    for id_, token in sorted(tokens.items()):
        known = token_id(token.content)
        if known is None and id_ == vocab_size + len(new) and token.content not in new:
            new.add(token.content)
        elif known != id_:
            unfit.append(f"{token.content} as {id_}")
            continue
        fitting[id_] = token
    if unfit:
        warnings.warn(
            f"These added tokens contradict the ids of {where}, and are left out: {some_of(unfit)}.", stacklevel=2
        )
    return fitting


def with_added_tokens(tokenizer_json: dict[str, Any], tokens: AddedTokens) -> dict[str, Any]:
    """The contents of a tokenizer.json that holds the tokens too."""
    entries = {entry["id"]: entry for entry in tokenizer_json.get("added_tokens") or ()}
    entries |= {id_: {"id": id_, **token.model_dump()} for id_, token in tokens.items()}
    return tokenizer_json | {"added_tokens": [entries[id_] for id_ in sorted(entries)]}


def is_marker(text: str) -> bool:
    """Whether an added token looks like `<|end|>` or `### End`, and not like a word."""
    return len(text.strip()) > 2 and not text.strip()[0].isalnum()


def role_markers(tokens: Iterable[str], templates: Collection[str]) -> set[str]:
    """Those of the added tokens that name a role, such as `<|User|>`, and that one of the chat templates writes."""
    naming = (text for text in tokens if is_marker(text) and _ROLE.search(text))
    return {text for text in naming if any(text in template for template in templates)}


def token_texts(values: Iterable[Any]) -> list[str]:
    """A config gives a token as text, or as an object with its content."""
    texts = (value.get("content") if isinstance(value, dict) else value for value in values)
    return [text for text in texts if isinstance(text, str)]
