"""A progress bar, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(
    label: str, total: int, unit: str, *, shown: bool = True, done: int = 0
) -> Iterator[Callable[..., None]]:
    """Yields a function to call with each amount done, and a status.

    Off a terminal it prints a line at the end and, if the work is slow, one at each tenth.
    """
    console, in_bytes = Console(stderr=True), unit == "bytes"
    counts = (progress.DownloadColumn(), progress.TransferSpeedColumn()) if in_bytes else ("{task.completed}", unit)
    whole = f"{total / 1e6:,.1f} MB" if in_bytes else f"{total:,} {unit}"
    drawn = shown and console.is_terminal
    columns: tuple[Any, ...] = (
        label,
        progress.BarColumn(),
        *counts,
        progress.TimeRemainingColumn(),
        "{task.description}",
    )
    with progress.Progress(*columns, console=console, disable=not drawn) as bar:
        task = bar.add_task("", total=total, completed=done)
        last_line = time.monotonic()

        def advance(amount: int, status: str = "") -> None:
            nonlocal done, last_line
            bar.update(task, advance=amount, description=status)
            before, done = done, done + amount
            due = done >= total or time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES
            if shown and not drawn and due and 10 * done // total > 10 * before // total:
                last_line = time.monotonic()
                print(f"{label}: {100 * done // total}% of {whole} {status}".rstrip(), file=sys.stderr)

        yield advance
