"""The grammar that a constrained reply must follow, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jaxllm.errors import optional_import
from jaxllm.text.reply_form import ReplyForm, lists_its_keys
from jaxllm.text.reply_formats import NAME, ReplyFormat
from jaxllm.text.tokenizer import Tokenizer

EXTRA = "constraints"
# With free whitespace, a weak model can write nothing else until its tokens run out.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_EXACT = {"lenient": False, "coerce_one_of": False}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}


def reply_grammar(form: ReplyForm, json_schema: Any, regex: str | None, tokenizer: Tokenizer) -> str:
    rules = _Rules(tokenizer)
    answer = None if json_schema is None else rules.add(json_rule(json_schema))
    if regex is not None:
        answer = f"/{optional_import('llguidance', EXTRA).regex_to_lark(regex, '')}/"
    body = _with_calls(rules, form, form.calls, answer) if form.calls else answer
    return "\n".join([f"start: {_thought(rules, form)} ({body})", *rules.lines])


def json_rule(schema: Any) -> str:
    """A schema may choose its own whitespace, under `x-guidance`, but not to be enforced only in part."""
    if isinstance(schema, dict):
        own = schema.get("x-guidance")
        schema = schema | {"x-guidance": (own if isinstance(own, dict) else _ONE_LINE) | _EXACT}
    return f"%json {json.dumps(schema)}"


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Each object in some JSON, at any depth."""
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


class _Rules:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.lines: list[str] = []
        self._tokenizer = tokenizer

    def add(self, body: str, *, name: str = "rule", attributes: str = "") -> str:
        """Gives the new rule's name. One in capitals is a single token of the grammar."""
        name += f"_{len(self.lines)}"
        self.lines.append(f"{name}{attributes}: {body}")
        return name

    def marker(self, text: str) -> str:
        """Text in which a special token stands for that token."""
        parts = self._tokenizer.guard.parts(text)
        return " ".join(f"<[{part}]>" if isinstance(part, int) else _literal(part) for part in parts)

    def text_without(self, marker: str) -> str:
        """Plain tokens could spell the marker too, and the reply's parser could not tell."""
        spelled = "".join(f"\\x{{{ord(character):x}}}" for character in marker)
        return self.add(f"/(?s:.*)/ & ~/(?s:.*{spelled}.*)/", name="TEXT")

    def text_through(self, marker: str) -> str:
        if marker in self._tokenizer.codec.special_tokens:
            return f"{self.text_without(marker)} {self.marker(marker)}"
        return self.add(f"/(?s:.*)/ {_literal(marker)}", attributes="[lazy]")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _thought(rules: _Rules, form: ReplyForm) -> str:
    if not form.thought:
        return ""
    opening, closing = form.thought
    rest = f"{rules.text_through(closing)} /\\n{{1,2}}/?"
    return rest if form.starts_in_thought else f"({rules.marker(opening)} {rest})?"


def _with_calls(rules: _Rules, form: ReplyForm, calls: ReplyFormat, answer: str | None) -> str:
    """Without an `answer` that the text must match, it is free."""
    each = (
        f"{_literal(calls.head.replace(NAME, name))} {_arguments(rules, schema or {'type': 'object'}, calls.quote)}"
        for name, schema in form.tools.items()
    )
    opened = rules.add(f"({' | '.join(each)}) {_literal(calls.tail)} {rules.marker(calls.closing)}")
    call = rules.add(f"({rules.marker(calls.opening)}){'' if calls.closing else '?'} {opened}")
    is_single = form.one_call or not calls.closing
    only_calls = call if is_single else f"{call} ({_literal(calls.separator)} {call})*"
    if form.must_call:
        return only_calls
    if answer:
        return f"{only_calls} | {answer}"
    if not calls.closing:
        return only_calls + r" | /\s*([^{\s](?s:.*))?/"
    return f"({rules.text_through(calls.opening)} {opened})* {rules.text_without(calls.opening)}"


def _arguments(rules: _Rules, schema: dict[str, Any], quote: str) -> str:
    # A reference would lose its target if the schema were taken apart.
    if not quote or any("$ref" in part for part in objects_in(schema)):
        return rules.add(json_rule(schema))
    return _quoted_value(rules, schema, quote)


def _quoted_value(rules: _Rules, schema: Any, quote: str) -> str:
    """A value in Gemma's own syntax, if its schema is simple. Any other is written as JSON, and so fully enforced."""
    own = {key: value for key, value in schema.items() if key not in _ANNOTATIONS} if isinstance(schema, dict) else {}
    kind, marker = own.pop("type", None), rules.marker(quote)
    if kind == "string" and not own:
        return rules.add(f"{marker} {rules.text_through(quote)}")
    if kind in ("string", None) and own.keys() == {"enum"} and _are_plain_strings(own["enum"], quote):
        choices = (f"{marker} {_literal(choice)} {marker}" for choice in own["enum"])
        return rules.add(" | ".join(choices))
    if kind is None and own.keys() == {"anyOf"} and all(own["anyOf"]):
        return rules.add(" | ".join(_quoted_value(rules, choice, quote) for choice in own["anyOf"]))
    if kind == "array" and own.keys() == {"items"} and isinstance(own["items"], dict):
        item = _quoted_value(rules, own["items"], quote)
        return rules.add(f'"[" ({item} ("," {item})*)? "]"')
    is_closed = own.pop("additionalProperties", False) is False
    if kind == "object" and is_closed and own.keys() <= {"properties", "required"} and lists_its_keys(own):
        return _quoted_object(rules, own["properties"], own.get("required", []), quote)
    return rules.add(json_rule(schema))


def _quoted_object(rules: _Rules, properties: dict[str, Any], required: list[str], quote: str) -> str:
    """The keys are sorted, as the template sorts them. The rules are built from the last key back."""
    first, rest = "", ""  # the pairs from some key on: where none came before, and after a comma
    for key in sorted((key for key in properties if properties[key] is not False), key=str.lower, reverse=True):
        spelled = key if re.fullmatch(r"[\w.-]+", key) else json.dumps(key, ensure_ascii=False)
        pair = rules.add(f"{_literal(spelled + ':')} {_quoted_value(rules, properties[key], quote)}")
        if key in required:
            first, rest = rules.add(f"{pair} {rest}"), rules.add(f'"," {pair} {rest}')
        else:
            first = rules.add(f"{pair} {rest} | {first}" if first else f"({pair})?")
            rest = rules.add(f'("," {pair})? {rest}')
    return rules.add(f'"{{" {first} "}}"')


def _are_plain_strings(choices: Any, quote: str) -> bool:
    return bool(choices) and all(isinstance(choice, str) and quote not in choice for choice in choices)
