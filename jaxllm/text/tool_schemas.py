"""The schemas of tools, with their references and unions resolved for what follows neither."""

import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from jaxllm.errors import JaxLLMError
from jaxllm.text.guard import secret_word
from jaxllm.text.schemas import DEFINITIONS, KEYWORDS_BY_TYPE, subschemas

SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # of OpenAI, Anthropic and MCP
MAX_RESOLVED_PARTS = 2**16  # of all the tools. A few references can stand for a great many.
_MAX_DEPTH = 40
_UNIONS = ("anyOf", "oneOf")
DEFINED = re.compile(r"#/(\$defs|definitions)/([\w.-]+)")  # a reference to a definition
_UNCHECKED = {"pattern", "format", "multipleOf", "prefixItems", "patternProperties", "minProperties", "maxProperties"}
_BOUNDS = {
    **dict.fromkeys(("minimum", "minLength", "minItems"), operator.ge),
    **dict.fromkeys(("maximum", "maxLength", "maxItems"), operator.le),
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
Schema = dict[str, Any]


def json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "null")


def lists_its_keys(schema: Mapping[str, Any]) -> bool:
    """Whether the schema is met by an object that has only keys of its `properties`."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    adding = {"allOf", *_UNIONS, "$ref", "patternProperties", "minProperties", "if", "dependentSchemas"}
    return adding.isdisjoint(schema) and all(isinstance(key, str) and key in properties for key in required)


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The cases of which a value must meet one. Each has one type at most, and an `enum` in place of a `const`."""
    return list(_Resolver(root, iter(range(MAX_RESOLVED_PARTS))).cases(schema, ()))


def argument_schema(root: Schema, key: str) -> Any:
    cases = alternatives(root, root)
    listed = [case["properties"][key] for case in cases if key in _mapping(case.get("properties"))]
    return {"anyOf": listed or [case.get("additionalProperties", {}) for case in cases]}


def surely_fits(value: Any, schema: Any, root: Schema) -> bool:
    """It checks types, choices, bounds and parts. A value that other keywords restrict is not sure to fit."""

    def fits(case: Schema) -> bool:
        if not _is_of(value, case.get("type", json_type(value))) or case.keys() & _UNCHECKED:
            return False
        if _has_enum(case):
            return value in case["enum"]
        if isinstance(value, dict):
            listed, others = _mapping(case.get("properties")), case.get("additionalProperties", True)
            required = case["required"] if isinstance(case.get("required"), list) else []
            parts = (surely_fits(item, listed.get(key, others), root) for key, item in value.items())
            return all(str(key) in value for key in required) and all(parts)
        if isinstance(value, list) and not all(surely_fits(x, case.get("items", True), root) for x in value):
            return False
        size = len(value) if isinstance(value, str | list) else value
        bounds = [(compare, case[key]) for key, compare in _BOUNDS.items() if type(case.get(key)) in (int, float)]
        return size is None or all(compare(size, bound) for compare, bound in bounds)

    return any(map(fits, alternatives(schema, root)))


def with_defined_references(schema: Schema) -> Schema:
    """A copy whose references all point into `$defs`. zod's point to wherever it first used a part."""
    copy = json.loads(json.dumps(schema))
    resolver, names, targets = _Resolver(copy, iter(())), dict[str, str](), {}
    for part in list(subschemas(copy, in_notes=False)):
        reference = part.get("$ref")
        is_undefined = isinstance(reference, str) and not DEFINED.fullmatch(reference)
        if is_undefined and (target := resolver.target(part["$ref"])) is not None:
            name = names.setdefault(part["$ref"], f"jaxllm-{len(names)}")
            part["$ref"], targets[name] = f"#/$defs/{name}", target
    # Now that every reference is rewritten. A target may be the root, or lie inside another.
    defined = json.loads(json.dumps(targets))
    for part in [copy, *subschemas([*defined.values()], in_notes=False)]:
        for key in ("$id", "$anchor", *(DEFINITIONS if part is not copy else ())):
            part.pop(key, None)
    return copy | {"$defs": _mapping(copy.get("$defs")) | defined} if defined else copy


def resolved(schema: Schema, fuel: Iterator[int]) -> Schema:
    """A copy in which each part has its own type and fields. A schema that holds itself is cut where it recurs."""
    return _Resolver(schema, fuel).whole(schema, ())


def with_lost_parts_described(
    functions: list[Schema], render: Callable[[list[Schema]], str], *, descriptions: bool
) -> list[Schema]:
    """Adds an argument's schema to its tool's description, if the template omits one of its fields, choices or cases.

    With `descriptions`, an omitted description counts too.
    """
    owners: dict[str, tuple[int, str | None]] = {}  # of each stand-in

    def traced(number: int, argument: str | None, schema: Any) -> Any:
        def stand_in(like: Any) -> Any:
            owners[word := "1" + secret_word()] = number, argument
            return word if isinstance(like, str) else int(word)

        copy = json.loads(json.dumps(schema))
        for part in list(subschemas(copy, in_notes=False)):
            is_traced = part.get("description") in owners if isinstance(part.get("description"), str) else False
            if (
                descriptions
                and part.get("description")
                and not is_traced
                and (argument is not None or part is not copy)
            ):
                part["description"] = stand_in("")
            for case in (case for key in _UNIONS if isinstance(part.get(key), list) for case in part[key]):
                if isinstance(case, dict) and ("type" not in part or case.keys() - {"type"}):
                    case["description"] = stand_in("")
            if isinstance(part.get("enum"), list):
                part["enum"] = list(map(stand_in, part["enum"][:1]))
            if isinstance(part.get("properties"), dict):
                part["properties"] = {stand_in(key): value for key, value in part["properties"].items()}
        return copy

    def traced_function(number: int, function: Schema) -> Schema:
        schema = function.get("parameters", {})
        arguments = {key: traced(number, key, x) for key, x in _mapping(schema.get("properties")).items()}
        rest = traced(number, None, {key: x for key, x in schema.items() if key != "properties"})
        return function | {"parameters": rest | {"properties": arguments}}

    text = render([traced_function(*pair) for pair in enumerate(functions)])
    shown = set(re.findall(r"1\d{32}", text))
    described = [dict(function) for function in functions]
    for number, argument in dict.fromkeys(owner for word, owner in owners.items() if text and word not in shown):
        function = described[number]
        schema = function["parameters"] if argument is None else function["parameters"]["properties"][argument]
        note = f"Schema of {argument or 'the arguments'}: {json.dumps(schema, ensure_ascii=False)}"
        function["description"] = f"{function.get('description', '')} {note}".strip()
    return described


class _Resolver:
    def __init__(self, root: Schema, fuel: Iterator[int]) -> None:
        self._root = root
        self._fuel = fuel

    def cases(self, schema: Any, within: tuple[str, ...]) -> Iterator[Schema]:
        """`within` holds the references that have been followed to get here."""
        if schema is False:
            return
        own, within = self._merged(schema, within)
        if union := next((key for key in _UNIONS if isinstance(own.get(key), list)), None):
            shared = {key: value for key, value in own.items() if key != union}
            for case in own[union]:
                yield from self.cases({"allOf": [shared, case]} if case is not False else False, (*within, ""))
        elif isinstance(own.get("type"), list):
            for kind in own["type"]:
                choices = {"enum": [x for x in own["enum"] if _is_of(x, kind)]} if _has_enum(own) else {}
                yield from [own | {"type": kind} | choices] * (choices != {"enum": []})
        else:
            yield own

    def whole(self, schema: Any, within: tuple[str, ...]) -> Any:
        if not isinstance(schema, dict):
            return {} if schema is True else schema
        own, within = self._merged(schema, within)
        own = {key: self._inside(key, value, (*within, "")) for key, value in own.items()}
        if union := next((key for key in _UNIONS if isinstance(own.get(key), list)), None):
            cases = [case for case in own.pop(union) if isinstance(case, dict)]
            values = [case for case in cases if case.get("type") != "null"]
            own |= {"nullable": True} if len(values) < len(cases) else {}
            if len(values) == 1:
                return _both(values[0], own)
            kinds = list(dict.fromkeys(x["type"] for x in values if isinstance(x.get("type"), str)))
            # A template that follows a `oneOf` would take a list of types in its place.
            own = ({"type": kinds} if kinds and union == "anyOf" else {}) | own | {union: values}
        if isinstance(own.get("type"), list) and own.keys() - {"type", "description", "title", "default"}:
            others = [kind for kind in own["type"] if kind != "null"]
            if len(others) == 1:  # templates look into a value only if it has one type
                own |= {"type": others[0]} | ({"nullable": True} if "null" in own["type"] else {})
        return own

    def _inside(self, key: str, value: Any, within: tuple[str, ...]) -> Any:
        if key in ("properties", "patternProperties") and isinstance(value, dict):
            return {name: self.whole(part, within) for name, part in value.items()}
        if key in ("items", "prefixItems", *_UNIONS) and isinstance(value, list):
            return [self.whole(part, within) for part in value]
        return self.whole(value, within) if key in ("items", "additionalProperties") and value is not True else value

    def _merged(self, schema: Any, within: tuple[str, ...]) -> tuple[Schema, tuple[str, ...]]:
        """Takes in what `$ref` and `allOf` add, and says what its keywords only imply."""
        if next(self._fuel, None) is None:
            raise JaxLLMError(f"With their references resolved, the tools have over {MAX_RESOLVED_PARTS:,} parts.")
        own = {key: value for key, value in _mapping(schema).items() if key not in DEFINITIONS}
        if len(within) > _MAX_DEPTH:
            return {key: own[key] for key in ("type", "description", "$ref") if key in own}, within
        parts = own.pop("allOf") if isinstance(own.get("allOf"), list) else []
        if isinstance(reference := own.get("$ref"), str) and (target := self.target(reference)) is not None:
            if reference in within:
                return {"type": _mapping(target).get("type", "object")} | own, within
            del own["$ref"]
            parts, within = [target, *parts], (*within, reference)
        followed = within
        for part in parts:
            merged, inner = self._merged(part, within)
            own, followed = _both(merged, own), (*followed, *inner[len(within) :])
        if "const" in own:
            own["enum"] = [own.pop("const")]
        if "type" not in own and own.keys().isdisjoint(_UNIONS):
            kinds = [kind for kind, keywords in KEYWORDS_BY_TYPE.items() if keywords & own.keys()]
            kinds = list(dict.fromkeys(map(json_type, own["enum"]))) if _has_enum(own) else kinds
            own |= {"type": kinds if len(kinds) > 1 else kinds[0]} if kinds else {}
        return own, followed

    def target(self, reference: str) -> Any:
        if not reference.startswith("#/") and reference != "#":
            names = (("$id", reference), ("$anchor", reference.removeprefix("#")))
            return next((x for x in subschemas(self._root) if any(x.get(key) == name for key, name in names)), None)
        target: Any = self._root
        for step in filter(None, reference.split("/")[1:]):
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            steps = {str(at): x for at, x in enumerate(target)} if isinstance(target, list) else _mapping(target)
            target = steps.get(key)
        return target


def _both(first: Schema, second: Schema) -> Schema:
    """Where they clash, the second wins."""
    both = first | second
    if all(isinstance(each.get("properties"), dict) for each in (first, second)):
        shared = first["properties"].keys() & second["properties"].keys()
        both["properties"] = first["properties"] | second["properties"]
        both["properties"] |= {key: {"allOf": [first["properties"][key], second["properties"][key]]} for key in shared}
    if all(isinstance(each.get("required"), list) for each in (first, second)):
        both["required"] = first["required"] + [key for key in second["required"] if key not in first["required"]]
    return both


def _has_enum(schema: Schema) -> bool:
    return isinstance(schema.get("enum"), list)


def _is_of(value: Any, kind: Any) -> bool:
    return json_type(value) == kind or (kind == "number" and json_type(value) == "integer")


def _mapping(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}
