"""Turns the converter's errors, and the system's, into the one that users catch."""

from collections.abc import Iterator
from contextlib import contextmanager

from checkpoints_convert.errors import CheckpointError
from jaxllm.errors import JaxLLMError


@contextmanager
def as_refusals(action: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise JaxLLMError(str(error)) from None
    except OSError as error:
        raise JaxLLMError(f"Cannot {action}: {error}") from error
