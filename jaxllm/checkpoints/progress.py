"""A progress bar in bytes, on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


@contextmanager
def byte_progress(label: str, total: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount done. Off a terminal it prints a line for each tenth."""
    console = Console(stderr=True)
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    drawn = shown and console.is_terminal
    with progress.Progress(label, *columns, progress.TimeRemainingColumn(), console=console, disable=not drawn) as bar:
        task = bar.add_task(label, total=total)
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            bar.advance(task, amount)
            before, done = done, done + amount
            if shown and not drawn and 10 * done // total > 10 * before // total:
                print(f"{label}: {100 * done // total}% of {total / 1e6:,.1f} MB", file=sys.stderr)

        yield advance
