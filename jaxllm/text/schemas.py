"""Refusing a JSON schema that llguidance would take, and then enforce wrongly or crash on."""

from collections.abc import Iterator
from typing import Any

from jaxllm.errors import JaxLLMError, brief

MAX_PATTERN_LENGTH = 2**13  # characters; the time to compile one grows with its square
MAX_PROPERTIES = 2**10  # of one object
# llguidance follows references on the native stack, and overflowing that ends the process.
MAX_REFERENCE_LEVELS = 800
_LARGEST_EXACT = 2**53  # it holds numbers as float64

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples", "example")
_NUMBERS = ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def check_schema(schema: Any) -> None:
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
        if len(str(part.get("pattern"))) > MAX_PATTERN_LENGTH:
            raise JaxLLMError(f'"pattern" is over the limit of {MAX_PATTERN_LENGTH} characters.')
    _check_references(schema)


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and each one inside it. Data, such as a `const`, and the names of properties are passed over."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key not in _DATA:
                yield from subschemas([*value.values()] if key in _NAMED_SCHEMAS and isinstance(value, dict) else value)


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
