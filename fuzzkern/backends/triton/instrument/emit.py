"""The instructions that probes are made of."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic

from fuzzkern.backends.triton.hints import width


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
        return self.fold(self.call(tl.where, taken, 0, 1), self.builder.create_or)

    def any(self, flags: Any) -> Any:
        """Whether a lane is set."""
        union = self.fold(self.call(tl.where, flags, 1, 0), self.builder.create_or)
        return self.semantic.cast(union, tl.int1)

    def trip_class(self, span: Any, step: Any) -> Any:
        """An index into `TRIPS`, for a loop that counts up from 0 to `span`."""
        trips = self.wide(0)
        for reached in (self.wide(0), self.wide(step), self.add(step, step)):
            trips = self.add(trips, self.semantic.greater_than(span, reached))
        return trips

    def mask_state(self, mask: Any) -> Any:
        """An index into `MASKS`."""
        return self.subtract(self.fold(self.call(tl.where, mask, 1, 2), self.builder.create_or), 1)

    def outlier(self, pointers: Any, mask: Any, start: Any, size: Any) -> tuple[Any, Any]:
        """Whether a lane's element leaves the `size` bytes from `start`, and if so its address.

        Counted from the end and without sign, the addresses inside are the greatest of all. So one
        minimum answers for the block, and the compiler's time goes by the instructions a lane.
        """
        room = self.call(tl.maximum, self.subtract(size, width(pointers) - 1), self.wide(0))
        end = self.add(start, room)
        distances = self.call(tl.where, mask, self.subtract(pointers, end), self.wide(-1))
        least = self.fold(distances, self.builder.create_minui)
        first_inside = self.subtract(0, self.call(tl.maximum, room, self.wide(1)))
        unsigned = (self.semantic.cast(value, tl.uint64) for value in (least, first_inside))
        return self.semantic.less_than(*unsigned), self.add(end, least)

    def record(self, strays: Any, at: Any, launch: Any, about: Sequence[Any]) -> None:
        """Fill in the `Stray` at this address, unless a program has done so before."""
        with self._only_if(strays):
            claim = self.pointer(at, 0, tl.int64)
            holder = self.call(tl.atomic_cas, claim, self.wide(0), launch, sem="relaxed")
            with self._only_if(self.semantic.equal(holder, self.wide(0))):
                program = [self.call(tl.program_id, axis) for axis in range(3)]
                for word, value in enumerate((*about, *program), start=1):
                    self.call(tl.store, self.pointer(at, 8 * word, tl.int64), self.wide(value))

    def fold(self, values: Any, combine: Callable[[Any, Any], Any], axis: int | None = None) -> Any:
        if not values.type.is_block():
            return values

        def fill(reduction: Any) -> None:
            with self._keeping_position():
                types = [values.dtype.to_ir(self.builder)] * 2
                block = self.builder.create_block_with_parent(reduction.get_region(0), types)
                self.builder.create_reduce_ret(combine(block.arg(0), block.arg(1)))

        return self.semantic.reduction([values], axis, fill)[0]

    @contextlib.contextmanager
    def _only_if(self, condition: Any) -> Iterator[None]:
        branch = self.builder.create_if_op([], condition.handle, False)
        with self._keeping_position():
            self.builder.set_insertion_point_to_start(branch.get_then_block())
            yield

    @contextlib.contextmanager
    def _keeping_position(self) -> Iterator[None]:
        point, location = self.builder.get_insertion_point(), self.builder.get_loc()
        yield
        self.builder.restore_insertion_point(point)
        self.builder.set_loc(location)
