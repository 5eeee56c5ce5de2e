"""The order in which an interpreted launch runs its programs."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import FunctionType, ModuleType

from fuzzkern.backends.triton.grid import Grid
from fuzzkern.backends.triton.source import closure, parse
from fuzzkern.backends.triton.wrappers import kernel_function


def programs(grid: Grid, reverse: bool) -> Iterator[Grid]:
    """x varies fastest, as it does when a GPU hands out blocks."""
    xs, ys, zs = (range(size)[:: -1 if reverse else 1] for size in grid)
    return ((x, y, z) for z in zs for y in ys for x in xs)


def may_wait(function: FunctionType) -> bool:
    """Whether the kernel may spin on a lock or a flag, and so rely on the usual order."""
    nodes = list(reachable_nodes(function))
    words = {getattr(node, field, None) for node in nodes for field in ("attr", "id", "arg")}
    polls = any(word and word.startswith(("atomic_", "volatile")) for word in words)
    loops = any(isinstance(node, ast.While) for node in nodes)
    return (polls and loops) or "atomic_poll" in words


def reachable_nodes(
    function: FunctionType, seen: set[FunctionType] | None = None
) -> Iterator[ast.AST]:
    """The syntax of a Triton function, and of the user's functions that it calls."""
    seen = seen or set()
    seen.add(function)
    scope = {**function.__globals__, **closure(function)}
    for node in ast.walk(parse(function)):
        yield node
        callee = kernel_function(_lookup(node, scope))
        if callee and callee not in seen and not callee.__module__.startswith("triton."):
            yield from reachable_nodes(callee, seen)


def _lookup(node: ast.AST, scope: dict[str, object]) -> object:
    if isinstance(node, ast.Name):
        return scope.get(node.id)
    if isinstance(node, ast.Attribute):
        owner = _lookup(node.value, scope)
        return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
    return None
