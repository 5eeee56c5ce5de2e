"""Records which way the branches of some Python functions go, while a block runs."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

Branch = tuple[str, int, str]
"""The file, the line, and a name for the jump and the way that it went."""


@contextlib.contextmanager
def recording_branches(codes: Iterable[CodeType]) -> Iterator[dict[Branch, None]]:
    """Yields the branches taken on this thread, in order. Every Python call is slower meanwhile."""
    watched, taken = {id(code): code for code in codes}, dict[Branch, None]()

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if (code := watched.get(id(frame.f_code))) is None:
            return None
        jumps, previous = _jumps(code), -1

        def on_step(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal previous
            if event == "opcode" and jumps.get(frame.f_lasti, ()) != jumps.get(previous):
                if previous in jumps:
                    at, line = jumps[previous]
                    taken[code.co_filename, line, f"{at}>{frame.f_lasti}"] = None
                previous = frame.f_lasti
            return on_step

        frame.f_trace = on_step  # Python 3.13 sends opcode events only if this comes first.
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return on_step

    earlier, here = sys.gettrace(), sys._getframe()
    here.f_trace_opcodes = True  # Python 3.12 sends none unless a frame has asked beforehand.
    sys.settrace(on_call)
    try:
        yield taken
    finally:
        sys.settrace(earlier)


@functools.lru_cache(maxsize=1024)
def _jumps(code: CodeType) -> dict[int, tuple[int, int]]:
    """The offset and line of each conditional jump, by its own offset and those of its prefixes."""
    found: dict[int, tuple[int, int]] = {}
    offsets = []
    for instruction in dis.get_instructions(code):
        offsets.append(instruction.offset)
        if instruction.opcode != dis.EXTENDED_ARG:
            if "_IF_" in instruction.opname and instruction.positions:
                line = instruction.positions.lineno or code.co_firstlineno
                found |= dict.fromkeys(offsets, (instruction.offset, line))
            offsets = []
    return found
