"""Finds the source lines at which failing cases do something that no passing case does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fuzzkern.triage.trial import Sample

_MOST_LINES = 3
_STATES = {
    "branch": "take a branch",
    "if": "take the `if`",
    "else": "take the `else`",
    "trips:0": "skip the loop",
    "trips:1": "make one trip",
    "trips:2": "make two trips",
    "trips:many": "make three or more trips",
    "mask:none": "mask off every lane",
    "mask:some": "mask off some lanes",
    "mask:all": "mask off no lane",
}
"""In the order of how much each says about a bug."""

Line = tuple[str, int, str]


def separating_lines(samples: Iterable[Sample], fewest: int = 6) -> tuple[str, ...]:
    """In words. Of lines that all separate, only the first and most telling are named.

    It takes `fewest` cases of each outcome, since a few could be told apart by chance.
    """
    reached: dict[bool, list[dict[Line, set[str]]]] = {True: [], False: []}
    for sample in samples:
        reached[sample.fails].append(_by_line(sample.lines))
    failing, passing = reached[True], reached[False]
    if min(len(failing), len(passing)) < fewest:
        return ()
    found = []
    for line in failing[0]:
        innocent = set().union(*(each.get(line, ()) for each in passing))
        telling = [each.get(line, set()) - innocent for each in failing]
        # A line that passing cases never reach only follows from an earlier branch.
        if all(telling) and innocent:
            states = set.intersection(*telling) or set.union(*telling)
            kinds = {state.partition(" ")[0] for state in states}
            if known := [kind for kind in _STATES if kind in kinds]:
                found.append((list(_STATES).index(known[0]), line, known))
    found.sort(key=lambda each: each[0])
    return tuple(
        f"{file}:{number}: only failing cases {' or '.join(map(_STATES.__getitem__, known))}"
        f" here: {source}"
        for _, (file, number, source), known in found[:_MOST_LINES]
    )


def without_masks(lines: Iterable[str]) -> tuple[str, ...]:
    """Leaves out those of `separating_lines` that are about a mask."""
    return tuple(line for line in lines if "only failing cases mask off" not in line)


def _by_line(lines: Iterable[Sequence]) -> dict[Line, set[str]]:
    states: dict[Line, set[str]] = defaultdict(set)
    for file, number, state, source in lines:
        states[file, number, source].add(state)
    return states
