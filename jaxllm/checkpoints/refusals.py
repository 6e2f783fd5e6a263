"""Turns the converter's errors, and the system's, into the one that users catch."""

from collections.abc import Iterator
from contextlib import contextmanager

from checkpoints_convert.errors import CheckpointError
from jaxllm.errors import JaxLLMError

_BUCKET_CLIENTS = ("gcsfs", "google.", "botocore", "aiohttp")


@contextmanager
def as_refusals(action: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise JaxLLMError(str(error)) from None
    except Exception as error:
        # A bucket's client raises errors of its own, and its package may not be installed.
        if not isinstance(error, OSError | ImportError) and not type(error).__module__.startswith(_BUCKET_CLIENTS):
            raise
        raise JaxLLMError(f"Cannot {action}: {error}") from error
