"""The instructions that probes are made of."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic

from fuzzkern.execution.triton.probes.layout import NO_ADDRESS


def width(pointers: Any) -> int:
    """Bytes in the element that each points to."""
    element = pointers.dtype.element_ty
    return 8 if element.is_ptr() else max(element.primitive_bitwidth // 8, 1)


class Emitter:
    """Adds code at a builder's insertion point.

    Results go out through scalar stores only. A store of a block would claim a layout of its own,
    and could change the one that the kernel's values have.
    """

    def __init__(self, builder: Any) -> None:
        self.builder = builder
        self.semantic = TritonSemantic(builder)

    def call(self, builtin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return builtin(*args, **kwargs, _semantic=self.semantic)

    def wide(self, value: Any) -> Any:
        return self.semantic.cast(self.semantic.to_tensor(value), tl.int64)

    def add(self, left: Any, right: Any) -> Any:
        return self.semantic.add(self.wide(left), self.wide(right), False)

    def subtract(self, left: Any, right: Any) -> Any:
        return self.semantic.sub(self.wide(left), self.wide(right), False)

    def pointer(self, base: Any, offset: Any, dtype: Any) -> Any:
        return self.semantic.cast(self.add(base, offset), tl.pointer_type(dtype))

    def placeholder(self, name: str, operands: Sequence[Any], kind: Any) -> Any:
        """A value to be supplied later. It is pure, so the compiler drops it once it is unused."""
        handles, types = [operand.handle for operand in operands], [kind.to_ir(self.builder)]
        operation = self.builder.create_inline_asm(name, "", handles, types, True, 1)
        return tl.tensor(operation.get_result(0), kind)

    def arm(self, condition: Any) -> Any:
        """An index into `ARMS`."""
        taken = self.semantic.cast(condition, tl.int1)
        return self._fold(self.call(tl.where, taken, 0, 1), self.builder.create_or)

    def trip_class(self, span: Any, step: Any) -> Any:
        """An index into `TRIPS`, for a loop that counts up from 0 to `span`."""
        trips = self.wide(0)
        for reached in (self.wide(0), self.wide(step), self.add(step, step)):
            trips = self.add(trips, self.semantic.greater_than(span, reached))
        return trips

    def mask_state(self, mask: Any) -> Any:
        """An index into `MASKS`."""
        return self.subtract(self._fold(self.call(tl.where, mask, 1, 2), self.builder.create_or), 1)

    def inside(self, pointers: Any, start: Any, size: Any) -> Any:
        """Which of `pointers` have their whole element within `size` bytes from `start`."""
        room = self.call(tl.maximum, self.subtract(size, width(pointers) - 1), self.wide(0))
        # Unsigned, so that an address below the start is a huge offset.
        offsets = self.semantic.cast(self.subtract(pointers, start), tl.uint64)
        return self.semantic.less_than(offsets, self.semantic.cast(room, tl.uint64))

    def lowest(self, pointers: Any, among: Any) -> Any:
        addresses = self.call(tl.where, among, self.wide(pointers), self.wide(NO_ADDRESS))
        return self._fold(addresses, self.builder.create_minsi)

    def record(self, stray: Any, launch: Any, access: int, pointer: int, address: Any) -> None:
        """Fill in the `Stray`, if there is an address and no program has done so before."""
        with self._only_if(self.semantic.not_equal(address, self.wide(NO_ADDRESS))):
            claim = self.pointer(stray, 0, tl.int64)
            holder = self.call(tl.atomic_cas, claim, self.wide(0), launch, sem="relaxed")
            with self._only_if(self.semantic.equal(holder, self.wide(0))):
                program = [self.call(tl.program_id, axis) for axis in range(3)]
                for word, value in enumerate((access, pointer, address, *program), start=1):
                    self.call(tl.store, self.pointer(stray, 8 * word, tl.int64), self.wide(value))

    def _fold(self, values: Any, combine: Callable[[Any, Any], Any]) -> Any:
        if not values.type.is_block():
            return values

        def fill(reduction: Any) -> None:
            with self._excursion():
                types = [values.dtype.to_ir(self.builder)] * 2
                block = self.builder.create_block_with_parent(reduction.get_region(0), types)
                self.builder.create_reduce_ret(combine(block.arg(0), block.arg(1)))

        return self.semantic.reduction([values], None, fill)[0]

    @contextlib.contextmanager
    def _only_if(self, condition: Any) -> Iterator[None]:
        branch = self.builder.create_if_op([], condition.handle, False)
        with self._excursion():
            self.builder.set_insertion_point_to_start(branch.get_then_block())
            yield

    @contextlib.contextmanager
    def _excursion(self) -> Iterator[None]:
        point, location = self.builder.get_insertion_point(), self.builder.get_loc()
        yield
        self.builder.restore_insertion_point(point)
        self.builder.set_loc(location)
