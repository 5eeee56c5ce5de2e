"""Progress bars on standard error, for commands that take long on a large workdir."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from fuzzkern.report.text import safe

_QUIET_SECONDS = 0.5
"""A command that is over this soon shows nothing."""
_FEWEST_ITEMS = 20
_LINE_EVERY_SECONDS = 5.0

T = TypeVar("T")


class Bars:
    """A `Track`. Where standard error is no terminal, it prints a line every few seconds."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS

    def __call__(self, items: Sequence[T], doing: str) -> Iterator[T]:
        for done, item in enumerate(items):
            if len(items) >= _FEWEST_ITEMS and time.monotonic() >= self._due:
                yield from self._shown(items, done, safe(doing))
                return
            yield item

    def _shown(self, items: Sequence[T], done: int, doing: str) -> Iterator[T]:
        from rich import progress  # It takes a while to import.
        from rich.console import Console

        console = Console(stderr=True, highlight=False)
        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
        )
        task = bar.add_task(doing, total=len(items), completed=done)
        if console.is_interactive:
            bar.start()
        try:
            for item in items[done:]:
                if not console.is_interactive and time.monotonic() >= self._due:
                    self._due = time.monotonic() + _LINE_EVERY_SECONDS
                    console.print(bar.get_renderable())
                yield item
                bar.advance(task)
        finally:
            if console.is_interactive:
                bar.stop()
