"""Dims, and shape strings such as "B T 2*D": space-separated integer arithmetic over dims."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import TypeAlias

from fuzzkern.errors import HarnessError

Dims: TypeAlias = Mapping[str, int]
_ALLOWED = (
    *(ast.Expression, ast.BinOp, ast.Name, ast.Load, ast.Constant),
    *(ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod),
)


@dataclass(frozen=True)
class Dim:
    """The sizes that a harness allows for one named dimension."""

    low: int
    high: int
    allowed: tuple[int, ...] = ()
    """The only values allowed, in order; empty for all from low to high."""

    def __contains__(self, value: int) -> bool:
        return value in self.allowed if self.allowed else self.low <= value <= self.high

    @property
    def looks_like_a_range(self) -> bool:
        """Whether this is a list such as [1, 512], where (1, 512) was probably meant."""
        return len(self.allowed) == 2 and self.low <= 1 and self.high >= 16

    def nearest(self, value: int) -> int:
        if self.allowed:
            return min(self.allowed, key=lambda allowed: abs(allowed - value))
        return min(max(value, self.low), self.high)


def split_shape(shape: object) -> tuple[str, ...]:
    """One checked expression for each axis."""
    if isinstance(shape, str):
        axes = re.sub(r"\s*([-+*/%])\s*", r"\1", shape).replace(",", " ").split()
    elif isinstance(shape, tuple | list):
        axes = [str(axis) for axis in shape]
    else:
        raise HarnessError(f'a shape is a string such as "B T 2*D", not {shape!r}')
    for axis in axes:
        _compile(axis)
    return tuple(axes)


def one_size(size: str | int) -> str:
    axes = split_shape(str(size))
    if len(axes) != 1:
        raise HarnessError(f"expected one size, not {size!r}")
    return axes[0]


def names_in(expression: str) -> tuple[str, ...]:
    return _compile(expression).co_names


def evaluate(expression: str, dims: Mapping[str, int]) -> int:
    """The expression's value, or -1, which no size can be, where it divides by zero."""
    if expression in dims:
        return dims[expression]
    try:
        return eval(_compile(expression), {"__builtins__": {}}, dims)
    except ZeroDivisionError:
        return -1


@cache
def _compile(expression: str) -> CodeType:
    problem = HarnessError(f"size {expression!r} is not dims and integers joined by + - * // %")
    try:
        tree = ast.parse(expression, mode="eval")
    except SyntaxError:
        raise problem from None
    for node in ast.walk(tree):
        if not isinstance(node, _ALLOWED):
            raise problem
        if isinstance(node, ast.Constant) and type(node.value) is not int:
            raise problem
    return compile(tree, "<shape>", "eval")
