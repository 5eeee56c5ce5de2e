"""Checks and normalises each argument of `target`, with a message that names the mistake."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.harness.domain import needed_inputs
from fuzzkern.inputs.base import InputType
from fuzzkern.inputs.function import CALL_SETTINGS, Defaulted
from fuzzkern.model.dtypes import FLOAT8_ACCUMULATION, FLOATS, dtype_name
from fuzzkern.model.gates import GATES
from fuzzkern.model.names import unknown
from fuzzkern.model.shapes import Dim, names_in

_PRECISIONS = ("tf32", "tf32 convolutions", "dtype", FLOAT8_ACCUMULATION)


def listed(values: Any) -> tuple[Any, ...]:
    """Accepts one value where a list of them is expected."""
    many = isinstance(values, Iterable) and not isinstance(values, str)
    return tuple(values) if many else (values,)


def name(given: object) -> str:
    if not isinstance(given, str) or not given:
        raise HarnessError("the target needs a name: pass name=...")
    return given.encode(errors="backslashreplace").decode()  # SQLite takes no lone surrogate.


def dim(key: str, values: object) -> Dim:
    sizes = listed(values)
    if not isinstance(key, str) or not key.isidentifier():
        raise HarnessError(f"dim {key!r} is not a valid name")
    if not sizes or not all(type(size) is int and size >= 0 for size in sizes):
        raise HarnessError(f"dim {key!r} needs integers of 0 or more, not {values!r}")
    if not isinstance(values, tuple):
        return Dim(min(sizes), max(sizes), tuple(sorted(set(sizes))))
    if len(sizes) != 2 or sizes[0] > sizes[1]:
        raise HarnessError(
            f"dim {key!r} needs (low, high) with low <= high, or a list of values, not {values!r}"
        )
    return Dim(*sizes)


def inputs(declared: Mapping[str, InputType], dims: Collection[str]) -> None:
    if not isinstance(declared, Mapping) or not declared:
        raise HarnessError("inputs must map each argument's name to fk.tensor(...) or its like")
    for key, spec in declared.items():
        if not isinstance(spec, InputType):
            raise HarnessError(
                f"input {key!r} is {spec!r}; use fk.tensor, indices, lengths, offsets, choice,"
                " number or derived"
            )
        for used in (used for size in spec.sizes() for used in names_in(size)):
            if used not in dims:
                raise HarnessError(f"input {key!r} uses {unknown('dim', used, dims)}")
        for needed in spec.needs:
            known = [*declared, *dims, *CALL_SETTINGS]
            if needed not in known and not isinstance(needed, Defaulted):
                raise HarnessError(f"input {key!r} needs an {unknown('input', needed, known)}")
    try:
        graphlib.TopologicalSorter(needed_inputs(declared, dims)).prepare()
    except graphlib.CycleError as cycle:
        raise HarnessError(f"inputs need each other: {' -> '.join(cycle.args[1])}") from None


def grad(names: Iterable[str], declared: Mapping[str, InputType]) -> tuple[str, ...]:
    wanted = listed(names)
    for key in wanted:
        if key not in declared:
            raise HarnessError(f"grad names an {unknown('input', key, declared)}")
        if not declared[key].floating:
            raise HarnessError(f"grad names {key!r}, which is not a floating tensor")
    return tuple(key for key in declared if key in wanted)


def inplace(names: Iterable[str], declared: Mapping[str, InputType]) -> frozenset[str]:
    found = set()
    for key in listed(names):
        if key == "grad_output" and key not in declared:
            key = "upstream"  # torch's name for it
        if key not in declared and not re.fullmatch(r"upstream(\.\d+)?", str(key)):
            raise HarnessError(f"inplace names an {unknown('input', key, [*declared, 'upstream'])}")
        found.add(key)
    return frozenset(found)


def precision(declared: object, working: Iterable[str]) -> dict[str, str]:
    by_dtype = declared if isinstance(declared, Mapping) else dict.fromkeys(working, declared)
    found = {}
    for dtype, value in by_dtype.items():
        if value in _PRECISIONS:
            found[dtype_name(dtype)] = value
        elif value is not None:
            label = str(value).removeprefix("torch.")
            if label not in FLOATS:
                raise HarnessError(unknown("precision", value, [*_PRECISIONS, *FLOATS]))
            found[dtype_name(dtype)] = label
    return found


def rejects(declared: object) -> tuple[type[BaseException], ...]:
    for kind in (kinds := listed(declared)):
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise HarnessError(f"rejects needs exception types, not {kind!r}")
    return kinds


def waivers(declared: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(declared, Mapping):
        raise HarnessError('waive must map each gate to a reason: {"EXC-01:spread": "why"}')
    for key, reason in declared.items():
        gate, _, kind = str(key).partition(":")
        if gate not in GATES:
            raise HarnessError(f"waive names an {unknown('gate', gate, GATES)}")
        if kind and kind not in GATES[gate].kinds:
            raise HarnessError(f"waive names an {unknown(f'{gate} kind', kind, GATES[gate].kinds)}")
        if not isinstance(reason, str) or not reason.strip():
            raise HarnessError(f"the waiver of {key} needs a written reason")
    return dict(declared)


def out_dtype(declared: object) -> str | tuple[str | None, ...] | None:
    def one(dtype: object) -> str | None:
        return dtype if dtype is None or dtype == "dtype" else dtype_name(dtype)

    return tuple(map(one, declared)) if isinstance(declared, tuple | list) else one(declared)
