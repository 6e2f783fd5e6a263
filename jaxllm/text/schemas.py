"""A JSON schema as llguidance is to get it. One that it would enforce wrongly, or crash on, is refused."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxllm.errors import JaxLLMError, brief
from jaxllm.text.one_of import Cases

MAX_PATTERN_LENGTH = 2**13  # characters; the time to compile one grows with its square
MAX_FORCED_LENGTH = 2**14  # characters that a pattern's counts ask for; each mask may go through them all
MAX_PROPERTIES = 2**10  # of one object
# llguidance follows references on the native stack, and overflowing that ends the process.
MAX_REFERENCE_LEVELS = 800
_LARGEST_EXACT = 2**53  # it holds numbers as float64
_LONGEST_COUNTED = 2**10  # characters or items, in a schema that need not be enforced whole
_UNSUPPORTED_IN_REGEX = re.compile(r"\(\?<?[=!]|\\[bB1-9]")

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples", "example")
_NUMBERS = ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")

KEYWORDS_BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
ENFORCED = {"type", "enum", "const", "anyOf", "allOf", "oneOf", "$ref"}.union(*KEYWORDS_BY_TYPE.values())
# llguidance refuses these itself.
_REFUSED = {"not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"}
_REFUSED |= {"dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef"}
_OF_OTHER_DRAFTS = ("dependencies", "$recursiveRef", "divisibleBy", "disallow", "extends")
_IDLE: dict[str, tuple[Any, ...]] = {
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
    "not": (False,),
    "format": ("password", "binary", "path", "file-path", "directory-path", "textarea"),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "dependencies"), ({},)),
}
_KEYWORDS = ENFORCED | _REFUSED
_SURE_SIGNS = {"type", "properties", "enum", "const", "anyOf", "allOf", "oneOf", "$ref"}  # of a schema
DEFINITIONS = ("$defs", "definitions")
_LABELS = {"title", "description", "deprecated", "readOnly", "writeOnly", "id", "$schema", "$id", "$anchor", "$comment"}
_LABELS |= {"contentMediaType", "contentEncoding"}
_NOTES = {*DEFINITIONS, "default", "examples", "example", "contentSchema"}  # unlike labels, they may hold objects
_TYPES = (*KEYWORDS_BY_TYPE, "integer", "boolean", "null")
_COMBINATORS = ("anyOf", "allOf", "oneOf")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", *_COMBINATORS)
_WRAPPED = ("schema", "json_schema", "response_format", "format", "text", "function", "parameters", "input_schema")
_WRAPPER_TYPES = ("json_schema", "json_object", "function")
_REGEX_PART = re.compile(
    r"\\[pPxuU]\{[^{}]*\}|\\.|\[\^?\]?(?:\\.|[^]\\])*\]?|\{\s*(?P<count>\d++)[\d\s,]*\}|.", re.DOTALL
)


def unwrapped(schema: Any) -> Any:
    """The schema inside what an API holds one in, such as OpenAI's {"name": ..., "strict": ..., "schema": ...}."""
    if schema == {"type": "json_object"}:
        return {"type": "object"}
    if not isinstance(schema, dict) or schema.get("type", "json_schema") not in _WRAPPER_TYPES:
        return schema
    own = [
        key for key, x in schema.items() if isinstance(x, dict) or key not in ("type", "name", "description", "strict")
    ]
    if len(own) != 1 or own[0] not in _WRAPPED or not isinstance(inner := schema[own[0]], dict):
        return schema
    bare = unwrapped(inner)
    # These two could as well be the fields of an object that lacks its "properties".
    return schema if own[0] in ("format", "text") and bare is inner else bare


def enforceable(schema: Mapping[str, Any], fuel: Iterator[int]) -> dict[str, Any]:
    """A copy for llguidance, or a refusal. `fuel` bounds the search for cases of a `oneOf` that overlap."""
    copy = json.loads(json.dumps(schema))
    _check_limits(copy)
    references = [x for part in subschemas(copy) if isinstance(x := part.get("$ref"), str)]
    targets = {key for reference in references for key in reference.split("/")}
    parts = list(subschemas(copy, in_notes=False))
    for part in parts:
        _drop_idle_keywords(part)
        _check_keys(part, targets)
        _check_restricts(part, None if part is copy else targets)
    _to_latest_draft(parts)
    has_own_bases = any("$id" in part for part in parts[1:])
    cases = Cases({} if has_own_bases else copy, fuel)
    for part in parts if "oneOf" not in targets else ():
        if isinstance(part.get("oneOf"), list) and "anyOf" not in part and cases.are_disjoint(part):
            renamed = {"anyOf" if key == "oneOf" else key: value for key, value in part.items()}
            part.clear()
            part.update(renamed)
    # A type inside a `oneOf` could part cases that overlap as they were written.
    _infer_types(parts[:1] if any("oneOf" in part for part in parts) else parts)
    return copy


def loosened(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that allows no less, without what llguidance refuses or could run out of states for."""
    copy = json.loads(json.dumps(schema))
    for part in list(subschemas(copy, in_notes=False)):
        kinds = part["type"] if isinstance(part.get("type"), list) else [part.get("type")]
        if not all(kind in _TYPES for kind in kinds):
            part.pop("type", None)
        if "oneOf" in part:
            part.setdefault("anyOf", part.pop("oneOf"))
        takes_null = part is not copy and is_nullable(part)
        kept = {key: value for key, value in part.items() if _is_cheap(key, value)}
        part.clear()
        part |= {"anyOf": [kept, {"type": "null"}]} if takes_null and kept else kept
    return copy


def is_nullable(part: Mapping[str, Any]) -> bool:
    """Whether its writer means null to be allowed, though JSON Schema does not say so."""
    return part.get("nullable") is True or part.get("default", ...) is None


def _is_cheap(key: str, value: Any) -> bool:
    if key in ("minLength", "maxLength", "minItems", "maxItems"):
        return isinstance(value, int) and value <= _LONGEST_COUNTED
    if key in KEYWORDS_BY_TYPE["number"]:
        return type(value) in (int, float) and abs(value) <= _LARGEST_EXACT
    if key in ("required", "enum"):
        return isinstance(value, list) and bool(value)
    if key == "pattern":
        return not _UNSUPPORTED_IN_REGEX.search(str(value))
    return key in DEFINITIONS or (key in ENFORCED and key not in ("format", "minProperties", "maxProperties"))


def _drop_idle_keywords(part: dict[str, Any]) -> None:
    """Every value meets these, and llguidance would refuse them all the same."""
    idle = [key for key, values in _IDLE.items() if key in part and any(part[key] == x for x in values)]
    if "contains" not in part or (part.get("minContains") == 0 and "maxContains" not in part):
        idle += ["contains", "minContains", "maxContains"]
    if "if" not in part or part.keys().isdisjoint(("then", "else")):
        idle += ["if", "then", "else"]
    for key in idle:
        part.pop(key, None)
    if isinstance(part.get("anyOf"), list):  # zod writes an optional value as "never, or that"
        part["anyOf"] = [case for case in part["anyOf"] if case != {"not": {}}] or part["anyOf"]


def _to_latest_draft(parts: list[dict[str, Any]]) -> None:
    """Under an older draft, llguidance would pass over newer keywords such as "const". Names are spelt anew."""
    drafts = "".join(str(part.pop("$schema", "")) for part in parts)
    for part in parts:
        if "draft-04" in drafts and isinstance(part.get("id"), str):
            part["$id"] = part.pop("id")
        if not isinstance(part.get("$id"), str):
            continue
        base, _, fragment = part.pop("$id").partition("#")
        is_ignored = "draft-0" in drafts and "$ref" in part and part is not parts[0]  # as all beside a "$ref" was
        if base and not is_ignored:
            part["$id"] = base
        if fragment and not fragment.startswith("/"):
            part["$anchor"] = fragment


def _infer_types(parts: list[dict[str, Any]]) -> None:
    """A keyword binds only its own type, so without one, any text would fit "minItems"."""
    # These take their type from the schema that they refine.
    refining = {id(case) for part in parts if part.keys() & ENFORCED != {"anyOf"} for case in _cases(part)}
    for part in parts:
        if id(part) in refining or part.keys() & ENFORCED == {"anyOf"}:
            continue
        keys = {key for each in (part, *_cases(part)) for key in each}
        kinds = [kind for kind, keywords in KEYWORDS_BY_TYPE.items() if keys & keywords]
        if kinds and keys.isdisjoint(("type", "enum", "const", "$ref")):
            part["type"] = kinds if len(kinds) > 1 else kinds[0]


def _cases(part: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schemas that it combines, and those that they combine."""
    for key in _COMBINATORS:
        for case in part[key] if isinstance(part.get(key), list) else ():
            if isinstance(case, dict):
                yield case
                yield from _cases(case)


def check_counts(regex: str) -> None:
    """Refuses a regex such as `(a{1000}){1000}`. The lengths of alternatives are added, which errs on the safe side."""
    groups: list[list[int]] = [[]]  # for each open one, the least length of each of its parts
    for part in _REGEX_PART.finditer(regex):
        if part["count"] and groups[-1]:
            groups[-1][-1] *= max(int(part["count"][:12]), 1)
        elif part[0] == "(":
            groups.append([])
        elif part[0] == ")" and len(groups) > 1:
            length = sum(groups.pop())
            groups[-1].append(length)
        else:
            groups[-1].append(int(part[0] not in "?*+:|^$"))
    if sum(groups[0]) > MAX_FORCED_LENGTH:
        raise JaxLLMError(f"it is too complex, since its counts ask for over {MAX_FORCED_LENGTH:,} characters.")


def _check_keys(part: dict[str, Any], targets: set[str]) -> None:
    """JSON Schema takes any unknown key for a note. One that was plainly meant to restrict the reply is refused."""
    for key, value in part.items():
        if key in _OF_OTHER_DRAFTS:
            raise JaxLLMError(f'"{key}" is not supported.')
        if key in _KEYWORDS or key in targets or _is_note(key, value):
            continue
        if meant := next((_MISSPELLINGS[x] for x in _spellings(key) if x in _MISSPELLINGS), None):
            raise JaxLLMError(f'{brief(key)} is no keyword. Write "{meant}", or begin a note with "x-".')
        if isinstance(value, dict) and value.keys() & (ENFORCED if key in _WRAPPED else _SURE_SIGNS):
            raise JaxLLMError(
                f'{brief(key)} holds a schema, to no effect. Put it in "properties", or begin a note with "x-".'
            )


def _check_restricts(part: dict[str, Any], targets: set[str] | None) -> None:
    """One with no keyword allows anything, and is refused if it seems to ask for more. The root has no `targets`."""
    if not part.keys().isdisjoint(_KEYWORDS):
        return
    for key, value in part.items():
        if targets is not None and (key in targets or isinstance(value, bool)):  # such as OpenAPI's "nullable"
            continue
        if key in DEFINITIONS and value:
            raise JaxLLMError(f'it would allow anything, since no "$ref" picks one of its "{key}".')
        is_field = targets is None and (value in _TYPES or (isinstance(value, dict) and value.keys() & _SURE_SIGNS))
        if not key.startswith("x-") and (is_field or not _is_note(key, value)):
            raise JaxLLMError(
                f"{'it' if targets is None else 'a part of it'} would allow anything, since {brief(key)} restricts "
                'nothing. Put a field in "properties", or begin a note with "x-".'
            )


def _is_note(key: str, value: Any) -> bool:
    return key in _NOTES or key.startswith("x-") or (key in _LABELS and not isinstance(value, dict))


def _spellings(key: str) -> list[str]:
    """Its letters, and those with any one left out. A key and its misspelling share one of them."""
    letters = re.sub("[_ $-]", "", key[:40].lower())
    return [letters, *(letters[:at] + letters[at + 1 :] for at in range(len(letters)) if len(letters) > 4)]


_MISSPELLINGS = {x: key for key in sorted(ENFORCED | {"uniqueItems"}) for x in _spellings(key) if len(x) > 3}
_MISSPELLINGS |= {"min": "minimum", "max": "maximum", "regex": "pattern", "choices": "enum", "ref": "$ref"}


def _check_limits(schema: Any) -> None:
    for part in subschemas(schema):
        for keyword in _NUMBERS:
            for number, _ in values_in(part.get(keyword)):
                if isinstance(number, int) and abs(number) > _LARGEST_EXACT:
                    raise JaxLLMError(f'"{keyword}" has {brief(number)}, and is exact only up to 2**53. Use a string.')
        # A key that the schema does not list may come twice, and would count twice.
        has_free_keys = part.get("additionalProperties") is not False or "patternProperties" in part
        if isinstance(part.get("minProperties"), int) and part["minProperties"] > 1 and has_free_keys:
            raise JaxLLMError('"minProperties" above 1 needs "additionalProperties": false. Or use "required".')
        if part.get("x-guidance") not in (None, {}, {"whitespace_flexible": True}, {"whitespace_flexible": False}):
            raise JaxLLMError('"x-guidance" may hold only "whitespace_flexible".')
        for keyword in ("properties", "required"):
            if isinstance(part.get(keyword), dict | list) and len(part[keyword]) > MAX_PROPERTIES:
                raise JaxLLMError(f'"{keyword}" has {len(part[keyword])} keys, and the limit is {MAX_PROPERTIES}.')
        patterns = part["patternProperties"] if isinstance(part.get("patternProperties"), dict) else ()
        for pattern in (part.get("pattern"), *patterns):
            if len(str(pattern)) > MAX_PATTERN_LENGTH:
                raise JaxLLMError(f'"pattern" is over the limit of {MAX_PATTERN_LENGTH} characters.')
            if isinstance(pattern, str):
                check_counts(pattern)
        if "pattern" in part and isinstance(part.get("minLength"), int) and part["minLength"] > MAX_FORCED_LENGTH:
            raise JaxLLMError(f'"minLength" beside a "pattern" is over the limit of {MAX_FORCED_LENGTH:,}.')
    _check_references(schema)


def subschemas(schema: Any, *, in_notes: bool = True) -> Iterator[dict[str, Any]]:
    """The schema and each one inside it. Data, such as a `const`, and the names of properties are passed over.

    A reference may point into a key that is no keyword, so those are searched unless `in_notes` is false.
    """
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item, in_notes=in_notes)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _NAMED_SCHEMAS and isinstance(value, dict):
                yield from subschemas([*value.values()], in_notes=in_notes)
            elif key in _HOLD_SCHEMAS or (in_notes and key not in _DATA):
                yield from subschemas(value, in_notes=in_notes)


def values_in(value: Any, depth: int = 1) -> Iterator[tuple[Any, int]]:
    """Some JSON and each value inside it, with how deep each lies."""
    yield value, depth
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from values_in(item, depth + 1)


def _check_references(schema: Any) -> None:
    """A chain follows each reference once at most. So the sum of their depths bounds its length."""
    depths: dict[str, int] = {}
    for value, depth in values_in(schema):
        if isinstance(value, dict) and isinstance(target := value.get("$ref"), str):
            depths[target] = max(depths.get(target, 0), depth)
    if sum(depths.values()) > MAX_REFERENCE_LEVELS:
        raise JaxLLMError(
            f'"$ref" has {len(depths)} targets, and a chain of them could be {sum(depths.values())} levels deep. '
            f"The limit is {MAX_REFERENCE_LEVELS}."
        )
