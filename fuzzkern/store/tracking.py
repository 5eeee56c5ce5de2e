"""How a long pass over a workdir lets its caller show progress."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")


class Track(Protocol):
    def __call__(self, items: Sequence[T], doing: str) -> Iterator[T]:
        """Yields the items. `doing` is a label, such as "reading findings"."""


def untracked(items: Sequence[T], doing: str) -> Iterator[T]:
    return iter(items)
