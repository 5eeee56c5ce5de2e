"""Compares a kernel with a reference that is a kernel too, and so cannot be run in float64.

No budget can be derived for such a pair. Only errors that show at a result's scale are found.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from fuzzkern.model import places
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.oracle.gates import Observation
from fuzzkern.runtime.grad_mode import allowing_gradients
from fuzzkern.runtime.kernel import is_lost
from fuzzkern.runtime.reference.evaluation import users_code

TOLERANCE = 0.05
"""Of a result's largest element, or of the example's unit scale: six roundings in bfloat16."""


def compared(verdict: Verdict, seen: Observation, reference: Callable[..., Any]) -> Verdict:
    """The verdict of the gates that need no reference, with the differences added."""
    if verdict.violations or verdict.outcome != "judged":
        return verdict
    try:
        with users_code(seen.target), allowing_gradients(bool(seen.call.grad)):
            wanted = _results(seen, reference)
    except ReferenceRaised as error:
        return Verdict("invalid", note=str(error), device_lost=is_lost(seen.call.device))
    return replace(verdict, violations=tuple(_differences(seen, wanted)))


def _results(seen: Observation, reference: Callable[..., Any]) -> dict[str, Any]:
    call = seen.call
    leaves = call.bind(lambda n, x: x.values.contiguous().clone().requires_grad_(n in call.grad))
    given = {name: leaf.clone() if name in call.grad else leaf for name, leaf in leaves.items()}
    returned = places.leaves(reference(**given))
    results = returned | {places.updated(name): value for name, value in given.items()}
    results = {place: x.detach().clone() for place, x in results.items() if torch.is_tensor(x)}
    pairs = [
        (output, call.gradients[at].values.to(output.dtype, copy=True).contiguous())
        for at, output in enumerate(returned.values())
        if at in call.gradients and torch.is_tensor(output) and output.requires_grad
        if output.shape == call.gradients[at].values.shape
    ]
    if pairs:
        outputs, upstream = zip(*pairs, strict=True)
        wanted = [leaves[name] for name in call.grad]
        found = torch.autograd.grad(outputs, wanted, upstream, allow_unused=True)
        results |= dict(zip(map(places.gradient, call.grad), found, strict=True))
    return results


def _differences(seen: Observation, wanted: dict[str, Any]) -> Iterator[Violation]:
    for place, want in wanted.items():
        is_gradient, got = places.is_gradient(place), seen.run.results.get(place)
        if want is None or not want.numel() or (got is None and place.startswith("updated")):
            continue
        got = torch.zeros_like(want) if got is None and is_gradient else got
        if got is None or got.shape != want.shape:
            shape = "missing" if got is None else f"of shape {list(got.shape)}"
            message = f"{place} is {shape}, expected {list(want.shape)}"
            yield Violation("CMP-03", "shape", place, message, backward=is_gradient)
            continue
        is_exact, got, want = not want.is_floating_point(), got.double(), want.double()
        finite = want.isfinite()
        error = torch.where(finite, (got - want).abs().nan_to_num(torch.inf, torch.inf), 0).max()
        scale = max(float(torch.where(finite, want.abs(), 0).max()), TOLERANCE)
        if (drift := float(error) / scale) > (0 if is_exact else TOLERANCE):
            message = f"{place} differs by {float(error):.3g}, where its scale is {scale:.3g}"
            gate, drift = "CMP-02" if is_gradient else "CMP-01", min(drift, 1e30)
            yield Violation(
                gate, "value", place, message, "", "", drift / TOLERANCE, drift, is_gradient
            )
