"""The kinds of garbage that a case may put in an input's dead elements."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from fuzzkern.model.case import Case
from fuzzkern.model.dtypes import FLOATS

if TYPE_CHECKING:
    from fuzzkern.inputs.array import ArrayInput

ASPECT = "garbage"
_WORDS = {"stale": "ordinary values", "huge": "huge values", "nan": "NaN", "inf": "Inf"}
"""Most ordinary first. An input that `Case.garbage` does not name gets zeros."""
_WEIGHTS = {None: 1, "stale": 2, "huge": 2, "nan": 4, "inf": 1}


def kinds(spec: ArrayInput) -> tuple[str, ...]:
    """Integers only get values that are valid for them: a sound kernel may follow a dead index."""
    if not spec.has_dead:
        return ()
    return tuple(_WORDS) if (spec.dtype or "float32") in FLOATS else ("stale",)


def with_kind(case: Case, name: str, kind: str | None) -> Case:
    """The case with this garbage in one input, or with zeros there for None."""
    others = {other: given for other, given in case.garbage.items() if other != name}
    return replace(case, garbage=others | ({name: kind} if kind else {}))


def redrawn(case: Case, arrays: Mapping[str, ArrayInput], rng: random.Random) -> Case:
    for name, spec in arrays.items():
        if spec.has_dead:
            options = (None, *kinds(spec))
            (kind,) = rng.choices(options, [_WEIGHTS[option] for option in options])
            case = with_kind(case, name, kind)
    return case


def simpler(case: Case) -> Iterator[Case]:
    """The case with more ordinary garbage in one input, boldest first."""
    order = [None, *_WORDS]
    for name, kind in case.garbage.items():
        yield from (with_kind(case, name, other) for other in order[: order.index(kind)])


def each_kind(case: Case, arrays: Mapping[str, ArrayInput]) -> Iterator[Case]:
    return (with_kind(case, name, kind) for name, spec in arrays.items() for kind in kinds(spec))


def holders(case: Case) -> list[str]:
    """The inputs in which the kernel gets garbage."""
    return [name for name in case.garbage if name in case.recipes()]


def describe(name: str, case: Case) -> str:
    return f"garbage ({_WORDS[case.garbage[name]]}) in the dead elements of {name}"


def misfit(case: Case, arrays: Mapping[str, ArrayInput]) -> str | None:
    for name, kind in case.garbage.items():
        if not (allowed := kinds(arrays[name]) if name in arrays else ()):
            return f"the harness declares no dead elements in {name!r}"
        if kind not in allowed:
            return f"the garbage of {name} must be one of {', '.join(allowed)}, not {kind!r}"
    return None
