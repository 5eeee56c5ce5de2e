"""A target's contract: the declarations that can make a case pass with no change to the kernel."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from fuzzkern.harness.target import Target
from fuzzkern.inputs.array import ArrayInput
from fuzzkern.model.gates import GATES
from fuzzkern.model.verdict import Violation


def contract_of(target: Target) -> str:
    """The contract as JSON, which is stored with each finding."""
    inputs = {name: _limits(spec) for name, spec in _numeric(target).items()}
    declared: dict[str, Any] = {
        "precision": dict(target.precision),
        "witness": target.witness is not None,
        "rejects": sorted(kind.__name__ for kind in target.rejects),
        "inplace": sorted(target.inplace),
        "out_dtype": target.out_dtype,
        "inputs": inputs,
        "upstream": _limits(target.domain.upstream),
    }
    # Only where they are declared, so that other harnesses' contracts keep their text.
    if not target.has_reference:
        declared["reference"] = False
    if target.ensures:
        declared["ensures"] = [each.name for each in target.ensures]
    return json.dumps(declared, sort_keys=True, separators=(",", ":"))


def changed_terms(earlier: str, now: str) -> list[str]:
    """The arguments of `fk.target` in which two contracts differ. An empty one is unknown."""
    if not (earlier and now):
        return []
    before, after = json.loads(earlier), json.loads(now)
    return [term for term in before if before[term] != after.get(term)]


def removed_check(violation: Violation, now: str) -> str:
    """What the violation was found by, if today's contract lacks it. No replay can then tell."""
    if not now:
        return ""
    terms = json.loads(now)
    if violation.gate == "PRP-01" and violation.site not in terms.get("ensures", ()):
        return f"the property {violation.site}"
    by_reference = GATES[violation.gate].needs_reference and violation.kind != "dtype"
    return "a reference" if by_reference and not terms.get("reference", True) else ""


def under_contract(target: Target, contract: str) -> Target:
    """Today's kernel and reference, with the declarations of an earlier contract."""
    terms = json.loads(contract)
    inputs = dict(target.inputs)
    for name, spec in _numeric(target).items():
        if name in terms["inputs"]:
            whole: Any = inputs[name]
            restored = _restored(spec, terms["inputs"][name])
            inputs[name] = restored if whole is spec else replace(whole, item=restored)
    upstream = _restored(target.domain.upstream, terms["upstream"])
    out_dtype = terms["out_dtype"]
    return replace(
        target,
        domain=replace(target.domain, inputs=inputs, upstream=upstream),
        precision=terms["precision"],
        witness=target.witness if terms["witness"] else None,
        rejects=tuple(kind for kind in target.rejects if kind.__name__ in terms["rejects"]),
        inplace=frozenset(terms["inplace"]),
        out_dtype=tuple(out_dtype) if isinstance(out_dtype, list) else out_dtype,
    )


def _numeric(target: Target) -> dict[str, ArrayInput]:
    """The declaration of each tensor of numbers, or of a list's items."""
    return {name: spec for name, spec in target.domain.all_arrays.items() if spec.numeric}


def _limits(spec: ArrayInput) -> dict[str, Any]:
    limits = {
        "range": spec.range,
        "finite": spec.finite,
        "transform": bool(spec.transform),
        "special": spec.special,
        "dead": spec.has_dead,
    }
    return {name: value for name, value in limits.items() if value}


def _restored(spec: Any, limits: dict[str, Any]) -> ArrayInput:
    return replace(
        spec,
        range=tuple(limits["range"]) if "range" in limits else None,
        finite="finite" in limits,
        special=tuple(limits.get("special", ())),
        transform=spec.transform if "transform" in limits else None,
        dead=spec.dead if "dead" in limits else None,
        has_dead=spec.has_dead and "dead" in limits,
    )
