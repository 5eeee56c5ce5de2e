"""Names for the results of a call, as they appear in messages and in stored findings."""

from __future__ import annotations

from typing import Any


def output(position: int) -> str:
    return f"output {position}"


def gradient(name: str) -> str:
    return f"gradient of {name}"


def updated(name: str) -> str:
    return f"updated {name}"


def is_gradient(place: str) -> bool:
    return place.startswith("gradient of ")


def outputs_of(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]
