"""The converter's refusal."""

from collections.abc import Iterable


class CheckpointError(Exception):
    """The message names the file or tensor at fault."""


def some_of(names: Iterable[str], limit: int = 4) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + more
