"""Which of a kernel's parameters each pointer in its IR comes from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

# Operations whose result points into whatever these operands point into.
_RESHAPES = ("splat", "unsplat", "broadcast", "expand_dims", "reshape", "trans")
_PASSED_ON = {f"tt.{name}": slice(0, 1) for name in ("addptr", "bitcast", *_RESHAPES)}
_PASSED_ON["arith.select"] = slice(1, 3)
_TERMINATORS = ("scf.yield", "scf.condition")


class Origins:
    """An operation not listed here, such as a cast from an integer, is an origin of its own."""

    def __init__(self, operations: Sequence[Any]) -> None:
        """`operations` has each one after those nested in it."""
        self._sources: dict[int, list[int]] = defaultdict(list)
        self._terminators: dict[int, Any] = {}
        for operation in operations:
            self._read(operation)

    def only(self, value: Any) -> int | None:
        """The id of the value that `value` derives from, unless there are several."""
        seen = [value.id()]
        for current in seen:
            seen += set(self._sources.get(current, ())).difference(seen)
        roots = [current for current in seen if current not in self._sources]
        return roots[0] if len(roots) == 1 else None

    def _read(self, operation: Any) -> None:
        name = operation.get_name()
        if name in _TERMINATORS:
            self._terminators[operation.get_block().get_parent().id()] = operation
        elif name in _PASSED_ON:
            self._sources[operation.get_result(0).id()] += _operands(operation)[_PASSED_ON[name]]
        elif name == "scf.if" and operation.get_num_results():
            for arm in (0, 1):
                self._join(_results(operation), self._region(operation, arm)[1])
        elif name == "scf.for":
            arguments, yielded = self._region(operation, 0)
            for carried in (_operands(operation)[3:], yielded):
                self._join(arguments[1:], carried)
                self._join(_results(operation), carried)
        elif name == "scf.while":
            tested, (_, *passed) = self._region(operation, 0)
            arguments, yielded = self._region(operation, 1)
            self._join(tested, _operands(operation))
            self._join(tested, yielded)
            self._join(arguments, passed)
            self._join(_results(operation), passed)

    def _region(self, operation: Any, index: int) -> tuple[list[int], list[int]]:
        """The values that enter a region, and those that leave it."""
        terminator = self._terminators[operation.get_region(index).id()]
        block = terminator.get_block()
        arguments = [block.get_argument(i).id() for i in range(block.get_num_arguments())]
        return arguments, _operands(terminator)

    def _join(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        for target, source in zip(targets, sources, strict=True):
            self._sources[target].append(source)


def _operands(operation: Any) -> list[int]:
    return [operation.get_operand(i).id() for i in range(operation.get_num_operands())]


def _results(operation: Any) -> list[int]:
    return [operation.get_result(i).id() for i in range(operation.get_num_results())]
