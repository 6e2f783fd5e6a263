"""The one exception that users catch, and the checks that raise it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from numbers import Integral
from types import ModuleType
from typing import Any, TypeVar

import pydantic

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


class JaxLLMError(Exception):
    """A refusal. The message names the file, key or tensor at fault, and what to do."""


@contextmanager
def blaming(where: str | None) -> Iterator[None]:
    """Puts `where` before the message of a refusal."""
    try:
        yield
    except JaxLLMError as error:
        raise JaxLLMError(f"{where}: {error}" if where else str(error)) from None


def optional_import(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise JaxLLMError(f'This needs {module}. In the jaxllm checkout, run: pip install ".[{extra}]"') from None


def validated(schema: type[Schema], values: Mapping[str, Any], where: str) -> Schema:
    """`values` parsed as `schema`, or a refusal that names each bad key."""
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as error:
        raise JaxLLMError(f"{where}: " + "; ".join(map(describe_fault, error.errors()))) from None


def describe_fault(fault: Mapping[str, Any]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return f"{key} is missing"
    if fault["type"] == "extra_forbidden":
        return f"{key} is not known"
    return f"{key} is {fault['input']!r}: {fault['msg'].removeprefix('Value error, ')}"


def positive_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise JaxLLMError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)
