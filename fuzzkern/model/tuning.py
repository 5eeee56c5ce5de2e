"""What state Triton's autotuner is in during a call, and what it chose."""

from __future__ import annotations

from collections import deque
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


class RecentChoices:
    """What autotuners chose in this process's latest calls. Any of them could have been a first."""

    def __init__(self, calls: int) -> None:
        self._calls = calls
        self._order: deque[Mapping[Hashable, Choice]] = deque()
        self._by_key: dict[Hashable, deque[Choice]] = {}

    def add(self, choices: Mapping[Hashable, Choice]) -> None:
        if not choices:
            return
        self._order.append(choices)
        for key, choice in choices.items():
            self._by_key.setdefault(key, deque()).append(choice)
        for key in self._order.popleft() if len(self._order) > self._calls else ():
            self._by_key[key].popleft()
            if not self._by_key[key]:
                del self._by_key[key]

    def unsuitable(self, key: Hashable, now: Choice) -> Choice | None:
        """The latest choice for this key whose config the present launch could not have chosen."""
        suitable = set(map(id, now.candidates))  # Comparing configs by value is slow.
        for earlier in reversed(self._by_key.get(key, ())):
            if id(earlier.config) not in suitable and earlier.config not in now.candidates:
                return earlier
        return None


recent_choices = RecentChoices(calls=64)
"""Few, so that triage, which replays the calls before a suspect, soon has the one that counts."""
