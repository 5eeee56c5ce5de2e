"""The ordinary case of a target, and fitting a stored case to a harness."""

from __future__ import annotations

from dataclasses import replace

from fuzzkern.fuzzer.sizes import MAX_ELEMENTS
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs import garbage
from fuzzkern.model.case import Case
from fuzzkern.model.shapes import Dims

_HOPELESS_ELEMENTS = 2**29
"""Each float64 copy of this many elements takes 4 GB. A smaller case may fit in memory."""


def nominal_case(domain: Domain) -> Case:
    """The case that a typical unit test runs: one shape, and contiguous, normal values."""
    return Case(
        dims=dict(domain.nominal),
        dtype=nominal_dtype(domain),
        tensors={name: spec.nominal() for name, spec in domain.arrays.items()},
        scalars={name: spec.nominal() for name, spec in domain.scalars.items()},
        cuts={name: spec.nominal() for name, spec in domain.offsets.items()},
        extras={name: spec.nominal() for name, spec in domain.extras.items()},
        grad=domain.grad,
    )


def nominal_dtype(domain: Domain) -> str:
    return "float32" if "float32" in domain.dtypes else domain.dtypes[0]


def completed(case: Case, domain: Domain) -> Case:
    """Fills what the case leaves out from the nominal case, so that a seed can be short."""
    nominal = nominal_case(domain)
    return replace(
        case,
        dims={**nominal.dims, **case.dims},
        tensors={**nominal.tensors, **case.tensors},
        scalars={**nominal.scalars, **case.scalars},
        cuts={**nominal.cuts, **case.cuts},
        extras={**nominal.extras, **case.extras},
    )


def misfit(case: Case, domain: Domain) -> str | None:
    """Why the harness does not accept this completed case, or None if it does."""
    for kind, used, declared in (
        ("dim", case.dims, domain.dims),
        ("tensor", case.tensors, domain.arrays),
        ("scalar", case.scalars, domain.scalars),
        ("offsets input", case.cuts, domain.offsets),
        ("input", case.extras, domain.extras),
        ("gradient", case.grad, domain.grad),
        ("dim", [tiling.dim for tiling in case.tiling or ()], domain.dims),
        ("dtype", [case.dtype], domain.dtypes),
        ("shared tensor", [(first, name) for name, first in case.same.items()], domain.shareable),
    ):
        for name in used:
            if name not in declared:
                return f"the harness declares no {kind} {name!r}"
    for name, recipe in case.input_recipes().items():
        if reason := domain.inputs[name].misfit(name, recipe):
            return reason
    if not domain.admits(case.dims, case.scalars):
        beside = ", ".join(f"{name}={case.scalars[name]!r}" for name in domain.where_scalars)
        return f"the harness does not allow the dims {dict(case.dims)}" + (
            beside and f" with {beside}"
        )
    return garbage.misfit(case, domain.arrays)


def oversize(case: Case, domain: Domain) -> str | None:
    """Why a case that the harness accepts is too large to run, or None."""
    case = completed(case, domain)
    return None if case.is_large or misfit(case, domain) else excess(domain, case.dims)


def unrunnable_size(domain: Domain) -> str | None:
    """Why even the smallest case is too large to try, or None."""
    lows = {name: dim.low for name, dim in domain.dims.items()}
    smallest = min(lows, domain.nominal, key=domain.elements)
    if domain.elements(smallest) <= _HOPELESS_ELEMENTS:
        return None
    advice = "declare smaller dims too, and the large ones are still run"
    return f"its smallest case is too large: {excess(domain, smallest)}; {advice}"


def excess(domain: Domain, dims: Dims) -> str | None:
    """By how much inputs of these dims pass the limit on a case's size, or None."""
    if (elements := domain.elements(dims)) <= MAX_ELEMENTS:
        return None
    sizes = "".join(f"{name}={size} " for name, size in dims.items())
    where = f"at {sizes}" if sizes else ""
    return f"{where}the inputs have {elements:,} elements, and the limit is {MAX_ELEMENTS:,}"
