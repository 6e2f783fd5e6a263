"""The side files of a run. They are its source's, with the template, the tokens and the stops that the run adds."""

import json
import warnings
from collections.abc import Collection
from typing import Any

from etils.epath import Path

from checkpoints_convert.paths import as_path
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.side_files import remove_templates
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.files import read_json, read_text
from jaxllm.requests.generation_config import generation_defaults
from jaxllm.text.added_tokens import AddedToken, with_added_tokens
from jaxllm.text.template_files import TEMPLATE_FILE
from jaxllm.text.tokenizer import Tokenizer, read_tokenizer, read_tokenizer_config
from jaxllm.text.turn_markers import THOUGHT_WORD

_TOKENIZER_CONFIG, _GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"


def set_template(folder: Path, location: str) -> Tokenizer:
    """Replaces all of the folder's templates, and gives its tokenizer."""
    with as_refusals(f"read {location}"):
        source = read_text(as_path(location))
    if "messages" not in source or location.lower().endswith(".json"):
        raise JaxLLMError(f"{location} is not a chat template: a file of Jinja that writes out `messages`.")
    remove_templates(folder)
    (folder / TEMPLATE_FILE).write_bytes(source.encode())
    config = read_json(folder / _TOKENIZER_CONFIG, optional=True)
    if config.pop("chat_template", None):
        _write_json(folder / _TOKENIZER_CONFIG, config)
    tokenizer = _reread(folder)
    with blaming(location):
        tokenizer.template(has_tools=False).check_syntax()
    return tokenizer


def add_tokens(folder: Path, tokenizer: Tokenizer, texts: list[str]) -> Tokenizer:
    """Each new one gets the next id. A marker of the chat template's turns is special, so no message can forge it."""
    template = tokenizer.template(has_tools=False) if tokenizer.chat_template else None
    turns = template.traits.plain_turns if template else ""
    tokens, next_id = dict(tokenizer.codec.added), tokenizer.vocab_size
    for text in dict.fromkeys(texts):
        if not text.strip() or not tokenizer.encode(text, add_special_tokens=False):
            raise JaxLLMError(f"add_token is {text!r}, and must have a visible character.")
        if text in tokenizer.codec.special_tokens:
            continue
        id_ = tokenizer.codec.token_id(text)
        if id_ is None:
            id_, next_id = next_id, next_id + 1
        elif tokenizer.token_bytes(id_) != text.encode():
            raise JaxLLMError(f"add_token is {text!r}, which is how the tokenizer spells its id {id_}. Choose another.")
        marks_turns = text in turns and not text.isalnum() and not THOUGHT_WORD.search(text)
        tokens[id_] = tokens.get(id_, AddedToken(content=text)).model_copy(update={"special": marks_turns})
    # Once the config has this list, transformers reads neither special_tokens_map.json nor added_tokens.json.
    listed = {str(id_): token.model_dump() for id_, token in sorted(tokens.items())}
    _write_json(folder / _TOKENIZER_CONFIG, read_tokenizer_config(folder) | {"added_tokens_decoder": listed})
    if (path := folder / "tokenizer.json").is_file() and not (folder / "tokenizer.jsonl").is_file():
        _write_json(path, with_added_tokens(read_json(path), tokens))
    return _reread(folder)


def add_stops(folder: Path, model_config: dict[str, Any], stops: Collection[int | str]) -> None:
    """Lists the ids and texts in generation_config.json, unless other engines already stop at them all."""
    config = read_json(folder / _GENERATION_CONFIG, optional=True)
    has_own_ids = config.get("eos_token_id") is not None
    with warnings.catch_warnings(action="ignore"):  # they were given when the model was opened
        defaults = generation_defaults(config, {} if has_own_ids else model_config, None)
    ids = [stop for stop in stops if isinstance(stop, int) and stop not in defaults.listed_ids]
    texts = [stop for stop in stops if isinstance(stop, str) and stop not in defaults.options.stop]
    if not (ids or texts):
        return
    if not config:  # once this file exists, transformers no longer looks in config.json
        config = {key: model_config[key] for key in ("bos_token_id", "pad_token_id") if key in model_config}
    config["eos_token_id"] = [*defaults.listed_ids, *ids]
    if texts:
        config["stop_strings"] = [*defaults.options.stop, *texts]
    if defaults.suppressed_ids.intersection(ids):
        config["suppress_tokens"] = sorted(defaults.suppressed_ids.difference(ids))
    _write_json(folder / _GENERATION_CONFIG, config)


def _reread(folder: Path) -> Tokenizer:
    tokenizer = read_tokenizer(folder)
    assert tokenizer
    return tokenizer


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(values, indent=2, ensure_ascii=False).encode() + b"\n")
