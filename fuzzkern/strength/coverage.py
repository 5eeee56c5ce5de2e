"""Which features show that a case ran a given piece of a Triton function."""

from __future__ import annotations

import ast

from fuzzkern.strength.program import Program

_LOOPED = ("trips:1", "trips:2", "trips:many")
UNPROBED = "a launch without probes"
"""The feature of a case that may have run any line, for all that is known."""


def entered(function: str) -> str:
    """The feature of a case that launched the function, or passed it to a kernel."""
    return f"{function}:entered"


def evidence(program: Program, node: ast.AST, callers: tuple[str, ...] = ()) -> set[str]:
    """A case ran the node if it has any of these features."""
    key = program.owner[node]
    name, child = program.sources[key].name, node
    for outer in program.ancestors(node):
        for arm in ("body", "orelse"):
            block = getattr(outer, arm, [])
            block = block if isinstance(block, list) else [block]
            if child not in block:
                continue
            for earlier in reversed(block[: block.index(child)]):
                if isinstance(earlier, ast.If) and (way := _way_past(earlier)):
                    return {f"{name}:{earlier.lineno}:{way}"}
            if isinstance(outer, ast.If | ast.IfExp):
                return {f"{name}:{outer.lineno}:{'if' if arm == 'body' else 'else'}"}
            if isinstance(outer, ast.For | ast.While):
                return {f"{name}:{outer.lineno}:{trips}" for trips in _LOOPED}
        child = outer
    uses = program.uses[key] if key not in callers else []
    return {entered(name)}.union(*(evidence(program, use, (*callers, key)) for use in uses))


def _way_past(branch: ast.If) -> str:
    """The arm that a program must take to get past the branch, if the other one returns."""
    if isinstance(branch.body[-1], ast.Return):
        return "else"
    return "if" if branch.orelse and isinstance(branch.orelse[-1], ast.Return) else ""
