"""A request for the compiler, as JSON, so that another process can carry it out."""

from __future__ import annotations

from typing import Any, TypedDict


class MissingBuild(TypedDict):
    """A compiled kernel that a launch needs, and that may not be in the cache yet."""

    key: str
    """Its place in the cache. It is the same in every process."""
    paths: list[str]
    """Each dtype and constant that it is compiled for. These choose the code that runs."""
    hints: list[str]
    """For each other argument, what the compiler is told: that it is 1, or aligned, or neither."""
    source: dict[str, Any] | None
    """What a compile worker needs. With None, only running the case can compile it."""
