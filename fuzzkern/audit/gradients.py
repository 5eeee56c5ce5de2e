"""Finds out whether a candidate has a backward pass of its own, and which inputs that reaches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from fuzzkern.harness.target import Function, Target
from fuzzkern.runtime.call import Call
from fuzzkern.synth.reference import Reference


def differentiable(reference: Reference, target: Target, call: Call) -> list[str]:
    """The inputs and parameters that both graphs reach, if the candidate's has a custom node.

    Without one, autograd has not seen its kernels, and whatever it computes is no claim.
    """
    plan, declared = reference.plan, reference.task.dry_run(())
    names = [n for n, a in plan.arguments.items() if n not in plan.structure and not a.overwritten]
    asked = [n for n in names if _requires_grad(declared.inputs[plan.arguments[n].position])]
    names = asked if asked or plan.backward else names
    for name, link in plan.links.items():
        names += [name] * (link.varied and _requires_grad(declared.state[plan.state[name].path]))
    names = [name for name in names if target.inputs[name].floating]
    found, nodes = _reached(target.kernel, call, names)
    if not any(map(_has_custom_backward, nodes)):
        return []
    return _reached(target.reference, call, names if plan.backward else found)[0]


def _requires_grad(value: Any) -> bool:
    return getattr(value, "requires_grad", False)


def _reached(function: Function, call: Call, names: list[str]) -> tuple[list[str], list[Any]]:
    """Those of `names` on which the outputs' graph depends, and that graph's nodes."""
    given = call.bind(
        lambda name, x: x.values.clone(memory_format=torch.contiguous_format).requires_grad_(
            name in names and x.values.element_size() > 1
        )
    )
    outputs = function(**given)  # In torch 2.11 a custom node lives only as long as they do.
    nodes = [*_nodes([out.grad_fn for out in outputs if torch.is_tensor(out)])]
    leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    return [name for name in names if id(given[name]) in leaves], nodes


def _nodes(waiting: list[Any]) -> Iterator[Any]:
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node


def _has_custom_backward(node: Any) -> bool:
    if isinstance(node, BackwardCFunction):
        return node._forward_cls.backward is not torch.autograd.Function.backward  # type: ignore[attr-defined]
    return "CppNode" in node.name()
