"""A tool's schema as a grammar of its arguments, in each syntax. The keys of an object may come in any order.

A value whose schema has rules that this file does not know is left to llguidance, and so is written as JSON.
"""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from jaxllm.errors import JaxLLMError
from jaxllm.text.calls import PYTHON_CONSTANTS
from jaxllm.text.grammar_rules import Rules, json_rule, literal
from jaxllm.text.reply_formats import PARAMETER, QUOTE, Syntax
from jaxllm.text.schemas import DEFINITIONS, ENFORCED, subschemas
from jaxllm.text.tool_schemas import DEFINED, alternatives, lists_its_keys, with_defined_references

_KEY_EDGE = r'[^\]\[{},:"<\s\x00-\x1f]'
_BARE_KEY = rf"{_KEY_EDGE}(({_KEY_EDGE}| )*{_KEY_EDGE})?"
_JSON_KEY = r'"([^"\\\x00-\x1f]|\\["\\bfnrt])*"'
# llguidance's own takes no escape that JSON does not need. A surrogate comes only in a pair.
_ESCAPE = r'\\(["\\\/bfnrt]|u(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}\\(?-i:u)d[c-f][0-9a-f]{2}))'
_JSON_STRING = rf'/"([^"\\\x00-\x1f]|{_ESCAPE})*"/'
# A value that held these would swallow what follows it, if the model left out its closing tag.
_AFTER_A_VALUE = ("\n<parameter", "\n</function")
_LINE_BREAK = literal("\n")
_TRACKED_KEYS = 64  # of an object, since llguidance gives a rule so many bits
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


def arguments_rule(rules: Rules, schema: dict[str, Any], syntax: Syntax, *, is_exact: bool, may_indent: bool) -> str:
    """Unless it `is_exact`, a value keeps the model's own syntax even if some of its rules are then not enforced."""
    kind = {"json": _JsonValues, "quoted": _QuotedValues, "tags": _TagValues}[syntax]
    return kind(rules, schema, is_exact=is_exact, may_indent=may_indent).whole()


class _JsonValues:
    """Each method gives the name or the body of a rule."""

    free_key = f"/{_JSON_KEY}:/"

    def __init__(self, rules: Rules, root: dict[str, Any], *, is_exact: bool, may_indent: bool) -> None:
        self._rules = rules
        self._root = root = with_defined_references(root)
        self._is_exact = is_exact
        self._may_indent = may_indent
        self._names: dict[str, str] = {}  # of the rule for each reference
        self._undefined: list[str] = []
        # Other kinds of reference would lose their targets if the schema were taken apart.
        self._is_separable = all(
            "$id" not in part and ("$ref" not in part or DEFINED.fullmatch(str(part["$ref"])))
            for part in subschemas(root)
        )

    def whole(self) -> str:
        name = self._arguments()
        while self._undefined:
            reference = self._undefined.pop()
            _, kind, key = reference.split("/")
            self._rules.define(self._names[reference], self._value(self._root.get(kind, {}).get(key, False)))
        return name

    def _arguments(self) -> str:
        if not self._is_separable:
            return self._rules.add(self._other(self._root))
        cases = [self._root] if self._is_exact else alternatives(self._root, self._root)
        return self._rules.add(" | ".join(map(self._value, cases)))

    def _value(self, schema: Any) -> str:
        own = _keywords(schema)
        if not own and schema is not False:
            return self._anything
        return self._rules.add(self._choice(own) or self._typed(own) or self._other(schema))

    def _other(self, schema: Any) -> str:
        if any("$ref" in part for part in subschemas(schema)):
            schema = schema | {kind: self._root[kind] for kind in DEFINITIONS if kind in self._root}
        return json_rule(schema)

    def _choice(self, own: dict[str, Any]) -> str | None:
        if own.keys() == {"$ref"}:
            if own["$ref"] not in self._names:
                self._names[own["$ref"]] = self._rules.declare()
                self._undefined.append(own["$ref"])
            return self._names[own["$ref"]]
        if own.keys() == {"anyOf"} or (own.keys() == {"allOf"} and len(own["allOf"]) == 1):
            (cases,) = own.values()
            return " | ".join(self._value(case) for case in cases if case is not False)
        if isinstance(own.get("type"), list) and own.keys().isdisjoint({"enum", "const"}):
            return " | ".join(self._value(own | {"type": kind}) for kind in own["type"])
        return None

    def _typed(self, own: dict[str, Any]) -> str | None:
        if own == {"type": "string"}:
            return self._string
        if own.get("type") == "array" and own.keys() <= {"type", "items", "minItems", "maxItems"}:
            is_simple = isinstance(own.get("items", {}), dict) and own.get("maxItems") != 0
            return self._array(own) if is_simple else None
        if own.get("type") == "object" and self._is_simple_object(own):
            members = self._members(own, self._key, self.free_key, self._after_key, f'"," {self._gap}')
            return f'"{{" {self._gap} ({members} {self._gap}){"" if own.get("required") else "?"} "}}"'
        return None

    def _is_simple_object(self, own: dict[str, Any]) -> bool:
        counted = {*own.get("required", ()), *(own.get("properties", ()) if self._is_exact else ())}
        return own.keys() <= _OBJECT_KEYWORDS and len(counted) <= _TRACKED_KEYS

    def _array(self, own: dict[str, Any]) -> str:
        item, fewest, most = self._value(own.get("items", {})), own.get("minItems", 0), own.get("maxItems")
        count = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        others = "" if most == 1 else f'("," {self._gap} {item}){count}'
        return f'"[" {self._gap} ({item} {others} {self._gap}){"" if fewest else "?"} "]"'

    def _members(
        self, own: dict[str, Any], key: Callable[[str], str], free_key: str, value: Callable[[Any], str], between: str
    ) -> str:
        """One or more. A rule's parameter has a bit for each key that has come, the required ones first."""
        rules, listed, required = self._rules, own.get("properties", {}), dict.fromkeys(own.get("required", []))
        others = own.get("additionalProperties", not (listed and lists_its_keys(own)))
        schemas = {name: listed.get(name, others) for name in (*required, *listed)}
        first, rest = rules.declare(), rules.declare()
        cases = []
        for bit, (name, schema) in enumerate(schemas.items()):
            if schema is not False and _keywords(schema).get("enum") != []:
                member = rules.add(f"{literal(key(name))} {value(schema)}")
                state = f"set_bit({bit}) %if bit_clear({bit})" if bit < _TRACKED_KEYS else "_"
                cases.append(f"{member} {rest}::{state}")
        if others is not False:
            spellings = [literal(x) for name in schemas for x in (key(name), _JsonValues._key(self, name))]
            unlisted = f" & ~({' | '.join(spellings)})" if schemas else ""
            member = rules.add(f"{rules.add(free_key + unlisted, name='KEY')} {value(others)}")
            cases.append(f"{member} {rest}::_")
        if not cases:
            return '""'
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        rules.define(f"{first}::_", " | ".join(cases))
        rules.define(f"{rest}::_", " | ".join([end, *(f"{between} {case}" for case in cases)]))
        return f"{first}::0x0"

    def _key(self, name: str) -> str:
        return json.dumps(name, ensure_ascii=False) + ":"

    def _after_key(self, schema: Any) -> str:
        return f'" "? {self._value(schema)}'

    @cached_property
    def _gap(self) -> str:
        return self._rules.add(r"/ |\n[ \t]{0,16}/" if self._may_indent else '" "', name="GAP") + "?"

    @cached_property
    def _anything(self) -> str:
        self._anything = name = self._rules.declare()  # first, since it refers to itself
        self._rules.define(name, self._value({"type": _types({})}))
        return name

    @cached_property
    def _string(self) -> str:
        return self._rules.add(_JSON_STRING, name="STRING")


class _QuotedValues(_JsonValues):
    """Gemma's syntax, which has bare keys and a marker around each string."""

    free_key = f"/({_BARE_KEY}|{_JSON_KEY}):/"

    def _choice(self, own: dict[str, Any]) -> str | None:
        if own.keys() - {"type"} not in ({"enum"}, {"const"}):
            return super()._choice(own)
        choices = [x for case in alternatives(own | {"type": _types(own)}, {}) for x in case["enum"]]
        quote = self._rules.marker(QUOTE)
        return " | ".join(
            f"{quote} {literal(x)} {quote}"
            if isinstance(x, str) and QUOTE not in x
            else self._rules.add(json_rule({"const": x}))
            for x in choices
        )

    def _typed(self, own: dict[str, Any]) -> str | None:
        if own.get("type") == "string" and (length := _length(own, is_exact=self._is_exact)):
            return f"{self._rules.marker(QUOTE)} {self._rules.text_through(QUOTE, length)}"
        if own.get("type") == "null":
            return '"null" | "None"'
        return super()._typed(own)

    def _other(self, schema: Any) -> str:
        kind = _keywords(schema).get("type")
        if self._is_exact or schema is False or kind in ("number", "integer", "boolean"):
            return super()._other(schema)
        return self._value({"type": kind}) if kind in ("string", "array", "object") else self._anything

    def _key(self, name: str) -> str:
        return f"{name}:" if re.fullmatch(_BARE_KEY, name) else super()._key(name)


class _TagValues(_JsonValues):
    """Qwen3-Coder's syntax. Each argument is a tag that holds bare text if it is a string, and JSON otherwise."""

    def _arguments(self) -> str:
        cases = [_keywords(case) for case in alternatives(self._root, self._root)]
        if not (self._is_separable and cases and all(map(self._is_simple_object, cases))):
            if self._is_exact:
                raise JaxLLMError("In this model's format, a strict tool's schema must simply list its properties.")
            cases = [{}]
        return self._rules.add(" | ".join(map(self._tags, cases)))

    def _tags(self, own: dict[str, Any]) -> str:
        opening = PARAMETER[0]
        members = self._members(own, lambda name: f"{opening}{name}>", rf"/{opening}[^>\n]+>/", self._content, "")
        return f"({members}){'' if own.get('required') else '?'}"

    def _content(self, schema: Any) -> str:
        rules, closing = self._rules, PARAMETER[1]
        values, texts = [], []
        for case in map(_keywords, alternatives(schema, self._root)):
            choices = case.get("enum", ())
            if choices and all(isinstance(x, str) and closing not in x for x in choices):
                values += [literal(x) or '""' for x in choices]
            elif case.get("type", "string") == "string" and (length := _length(case, is_exact=self._is_exact)):
                texts.append(length)
            else:
                values.append(self._value(case))
                constants = {"boolean": ("True", "False"), "null": ("None",)}.get(case.get("type", ""), ())
                values += [literal(x) for x in PYTHON_CONSTANTS if x in constants and not choices]
        if "{0,}" in texts:  # which covers every other case, and forgives a missing line break
            return f"{rules.text_through(closing, without=_AFTER_A_VALUE)} {rules.space}"
        bodies = [rules.text_through("\n" + closing, length, _AFTER_A_VALUE) for length in texts]
        bodies += [f"({' | '.join(values)}) {_LINE_BREAK}? {literal(closing)}"] if values else []
        return f"{_LINE_BREAK} ({' | '.join(bodies)}) {rules.space}"


def _keywords(schema: Any) -> dict[str, Any]:
    """A schema with any other keyword has been refused, so any other key is a note."""
    return {key: schema[key] for key in schema if key in ENFORCED} if isinstance(schema, dict) else {}


def _types(own: dict[str, Any]) -> list[str]:
    kinds = own.get("type", ["object", "array", "string", "number", "boolean", "null"])
    return kinds if isinstance(kinds, list) else [kinds]


def _length(own: dict[str, Any], *, is_exact: bool) -> str | None:
    """A regex's count for a string's characters, if that is all that need be enforced."""
    passed_over = set() if is_exact else {"pattern", "format"}
    if own.keys() - passed_over <= {"type", "minLength", "maxLength"}:
        return f"{{{own.get('minLength', 0)},{own.get('maxLength', '')}}}"
    return None
