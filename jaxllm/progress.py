"""A progress bar, on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress
from rich.console import Console


@contextmanager
def progress_bar(
    label: str, total: int, unit: str, *, shown: bool = True, done: int = 0
) -> Iterator[Callable[..., None]]:
    """Yields a function to call with each amount done, and a status. Off a terminal it prints each tenth."""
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

        def advance(amount: int, status: str = "") -> None:
            nonlocal done
            bar.update(task, advance=amount, description=status)
            before, done = done, done + amount
            if shown and not drawn and 10 * done // total > 10 * before // total:
                print(f"{label}: {100 * done // total}% of {whole} {status}".rstrip(), file=sys.stderr)

        yield advance
