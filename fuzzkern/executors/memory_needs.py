"""Estimates the memory that a large case takes, before any of it is allocated."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from fuzzkern.fuzzer.sizes import MAX_ELEMENTS
from fuzzkern.harness.target import Target
from fuzzkern.model.case import Case
from fuzzkern.model.shapes import Dims
from fuzzkern.runtime import large_memory
from fuzzkern.runtime.memory import is_far, wrap_zone
from fuzzkern.runtime.result_sizes import output_sizes

_BYTES_AN_ELEMENT = 128
"""Of inputs and results, where they are judged whole: float64 copies, budgets and witnesses."""
_GB = 2**30


def tensor_sizes(target: Target, case: Case, device: str) -> Iterator[tuple[int, int, bool]]:
    """The elements and item size of each tensor, and whether the kernel allocates it."""
    working = getattr(torch, case.dtype)
    for name, spec in target.inputs.items():
        dtype = getattr(torch, getattr(spec.innermost, "dtype", None) or case.dtype)
        yield spec.elements(case.dims), dtype.itemsize, False
        if name in case.grad:
            yield spec.elements(case.dims), dtype.itemsize, True
    for output in output_sizes(target, device):
        size = output.elements(case.dims), (output.dtype or working).itemsize
        yield *size, True
        if case.grad:
            yield *size, False


def elements(target: Target, case: Case, device: str, dims: Dims | None = None) -> int:
    """Of all inputs, results and upstream gradients."""
    return sum(n for n, _, _ in tensor_sizes(target, case.with_dims(dims or {}), device))


def largest(target: Target, case: Case, device: str) -> int:
    """The elements of the largest tensor."""
    return max((n for n, _, _ in tensor_sizes(target, case, device)), default=0)


def has_large_results(target: Target, case: Case, device: str) -> bool:
    """Whether an ordinary case has a result far larger than any that its inputs may be."""
    sizes = case.dims.values()
    if case.is_large or max(math.prod(sizes), max(sizes, default=0) ** 2) <= 2 * MAX_ELEMENTS:
        return False
    inputs = max(target.domain.elements(case.dims), MAX_ELEMENTS)
    return largest(target, case, device) > 2 * inputs


def wrap_zones(target: Target, case: Case, device: str) -> int:
    return sum(wrap_zone(n, size) for n, size, _ in tensor_sizes(target, case, device))


def bytes_needed(target: Target, case: Case, device: str) -> int:
    """It leaves out wrap zones, the kernel's own temporaries, and those of the reference."""
    if not case.periods:
        return elements(target, case, device) * _BYTES_AN_ELEMENT
    few_copies = {dim: min(3 * n, case.dims[dim]) for dim, n in case.periods.items()}
    judging = elements(target, case, device, few_copies) * _BYTES_AN_ELEMENT // 3
    tensors = [*tensor_sizes(target, case, device)]
    held = sum(n * size for n, size, _ in tensors)
    if device == "cpu":  # It commits only the pages that are touched.
        return judging + held
    # The kernel's own tensor is allocated before the guarded one that replaces it.
    replaced = (n * size for n, size, is_own in tensors if is_own and is_far([n], [1]))
    return judging + held + max(replaced, default=0)


def bytes_for_inputs(target: Target, case: Case) -> int:
    """What judging the inputs whole takes. Unlike `bytes_needed`, it runs no reference."""
    return target.domain.elements(case.dims) * _BYTES_AN_ELEMENT


def has_room_for_wrap_zones(target: Target, case: Case, device: str) -> bool:
    """They double what a GPU needs, and a CPU does not commit them."""
    needed = bytes_needed(target, case, device) + wrap_zones(target, case, device)
    return device == "cpu" or needed * 9 // 8 <= min(
        large_memory.cap(device), large_memory.free(device)
    )


def shortage(target: Target, case: Case, device: str, share_of_cap: float = 1) -> str:
    """Why the case does not fit under the cap, and what would help; or "" if it fits."""
    needed, cap = bytes_needed(target, case, device), large_memory.cap(device)
    if needed <= cap * share_of_cap:
        return ""
    total, enough = large_memory.total(device), -(-needed * 9 // 8 // _GB)
    remedy = f"--large-gb {enough} would let it fit"
    if needed > total:
        remedy = f"the device has only {total / _GB:.3g} GB"
    return f"it needs {needed / _GB:,.1f} GB, and the cap is {cap / _GB:.3g} GB; {remedy}"


def out_of_memory(device: str) -> str:
    cap = large_memory.cap(device) / _GB
    return f"out of memory on a large case; --large-gb raises the cap of {cap:.3g} GB"
