"""A target's contract: the declarations that can make a case pass with no change to the kernel."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from fuzzkern.harness.target import Target
from fuzzkern.inputs.array import ArrayInput


def contract_of(target: Target) -> str:
    """The contract as JSON, which is stored with each finding."""
    inputs = {name: _limits(spec) for name, spec in target.domain.arrays.items() if spec.numeric}
    declared = {
        "precision": dict(target.precision),
        "witness": target.witness is not None,
        "rejects": sorted(kind.__name__ for kind in target.rejects),
        "inplace": sorted(target.inplace),
        "out_dtype": target.out_dtype,
        "inputs": inputs,
        "upstream": _limits(target.domain.upstream),
    }
    return json.dumps(declared, sort_keys=True, separators=(",", ":"))


def changed_terms(earlier: str, now: str) -> list[str]:
    """The arguments of `fk.target` in which two contracts differ. An empty one is unknown."""
    if not (earlier and now):
        return []
    before, after = json.loads(earlier), json.loads(now)
    return [term for term in before if before[term] != after.get(term)]


def under_contract(target: Target, contract: str) -> Target:
    """Today's kernel and reference, with the declarations of an earlier contract."""
    terms = json.loads(contract)
    inputs = dict(target.inputs)
    for name, spec in target.domain.arrays.items():
        if spec.numeric and name in terms["inputs"]:
            inputs[name] = _restored(spec, terms["inputs"][name])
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


def _limits(spec: ArrayInput) -> dict[str, Any]:
    limits = {"range": spec.range, "finite": spec.finite, "transform": bool(spec.transform)}
    limits |= {"special": spec.special}
    return {name: value for name, value in limits.items() if value}


def _restored(spec: Any, limits: dict[str, Any]) -> ArrayInput:
    return replace(
        spec,
        range=tuple(limits["range"]) if "range" in limits else None,
        finite="finite" in limits,
        special=tuple(limits.get("special", ())),
        transform=spec.transform if "transform" in limits else None,
    )
