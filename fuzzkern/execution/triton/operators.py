"""A short cut for the binary operators, which are most of what a kernel executes.

Triton's semantic layer takes ten times longer to choose an instruction than numpy takes to run
it. The choice depends only on the operands' types, so it is watched once and then replayed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import triton.language as tl
from triton.language.semantic import TritonSemantic

from fuzzkern.execution.triton.builder import builder
from fuzzkern.execution.triton.classes import ARITHMETIC, BITWISE, COMPARISONS
from fuzzkern.execution.triton.errors import forwarder
from fuzzkern.execution.triton.formats import Handle, convert
from fuzzkern.execution.triton.running import LANES_PER_STEP, running

# Constants are part of a plan's key and sizes can be constants, so the plans need a cap.
_MAX_PLANS = 2048


class _Plan(NamedTuple):
    instruction: Callable[[Handle, Handle], Handle]
    swapped: bool
    own_cast: Any
    other_cast: Any
    constant: Handle | None
    result: Any
    steps: int


class _Watcher:
    """The builder, remembering the last instruction that it was given."""

    last: tuple[Callable[..., Any], tuple[Any, ...]]

    def __getattr__(self, name: str) -> Any:
        member = getattr(builder, name)
        if not name.startswith("create_"):
            return member

        def watched(*args: Any) -> Any:
            self.last = member, args
            return member(*args)

        return watched


def install() -> None:
    for name in (*ARITHMETIC, *BITWISE, *COMPARISONS):
        _shortcut(f"__{name}__", reflected=False)
    for name in (*ARITHMETIC, *BITWISE):
        _shortcut(f"__r{name}__", reflected=True)


def _shortcut(name: str, reflected: bool) -> None:
    slow = getattr(tl.tensor, name)
    tensor, constexpr = tl.tensor, tl.constexpr
    plans: dict[tuple[str, str], _Plan] = {}

    @forwarder
    def operator(self: Any, other: Any, _semantic: Any = None) -> Any:
        if type(other) is constexpr:
            other = other.value
        key = self.type.name, other.type.name if type(other) is tensor else repr(other)
        plan = plans.get(key)
        if plan is None:
            # Pointer minus integer is two instructions.
            if name == "__sub__" and self.dtype.is_ptr():
                return slow(self, other)
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plan = plans[key] = _watch(slow, self, other, reflected)
        instruction, swapped, own_cast, other_cast, constant, result, steps = plan
        a = self.handle if own_cast is None else convert(self.handle, own_cast)
        b = constant or (other.handle if other_cast is None else convert(other.handle, other_cast))
        running.trace.steps += steps
        # numpy broadcasts as Triton does, so the splats and broadcasts need no replaying.
        return tensor(instruction(b, a) if swapped else instruction(a, b), result)

    setattr(tl.tensor, name, operator)


@forwarder
def _watch(slow: Callable[..., Any], own: Any, other: Any, reflected: bool) -> _Plan:
    watcher = _Watcher()
    result = slow(own, other, _semantic=TritonSemantic(watcher))
    instruction, operands = watcher.last
    swapped = not own.dtype.is_ptr() if result.dtype.is_ptr() else reflected
    a, b = reversed(operands) if swapped else operands

    def cast(given: Any, used: Handle) -> Any:
        return None if given.dtype.name == used.dtype.name else used.dtype

    is_tensor = type(other) is tl.tensor
    return _Plan(
        instruction,
        swapped,
        own_cast=cast(own, a),
        other_cast=cast(other, b) if is_tensor else None,
        constant=None if is_tensor else Handle(b.data.flat[:1], b.dtype),
        result=result.type,
        steps=1 + result.handle.data.size // LANES_PER_STEP,
    )
