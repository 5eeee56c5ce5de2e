"""What state Triton's autotuner is in during a call, and what it chose. Plain data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Choice(NamedTuple):
    """The config that an autotuner keeps for one key."""

    kernel: str
    config: Any
    candidates: Sequence[Any]
    """The configs that pruning left, less those seen to fail."""
    has_trials: bool
    """Whether Triton makes trial runs to choose among them."""
    unkeyed: Mapping[str, object]
    """The launch's arguments that are no part of the key. A tensor is given by its shape."""


class TunedArgument(NamedTuple):
    kernel: str
    name: str


@dataclass(frozen=True)
class Tuning:
    """The default is a later call with the very arguments that each key was tuned on."""

    trials: bool = False
    """The first launch with each key makes a trial run, as a process's first call does."""
    undone: frozenset[TunedArgument] | None = None
    """If given, what trial runs change is recorded, and these arguments are put back."""
    kept: Mapping[Hashable, Choice] = field(default_factory=dict)
    """By autotuner and key: choices made in earlier calls, which this one has to use."""
