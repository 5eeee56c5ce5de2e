"""Notes the values of a kernel's formulas, as `instrument/operands.py` does on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import triton.language as tl

from fuzzkern.backends.triton.interpreter.running import running
from fuzzkern.backends.triton.source import constant_number
from fuzzkern.model.formulas import MEASURES, UNKNOWN, Formulas, Row


class Recorder:
    """Serves one function, whose rewritten code calls `note`."""

    formulas: Formulas

    def note(self, index: int, value: Any) -> Any:
        if (turn := running.turn) is None:
            return value
        row, nodes = Row(self.formulas, running.kernel, turn), self.formulas.nodes
        if (values := running.trace.operands.get(row)) is None:
            values = running.trace.operands[row] = [None] * len(nodes)
        op, args, _, _, about = nodes[index]
        if op in MEASURES:
            if type(value) is tl.tensor and value.dtype.is_floating():
                values[index] = _measure(op, value.handle.data)
        elif type(value) is not tl.tensor:
            values[index] = constant_number(value)
        elif value.type.is_block() or value.dtype.is_ptr():
            values[index] = UNKNOWN
        else:
            values[index] = value.handle.data.item()
            if op == "program":
                values[args[0]] = running.grid[about]
        return value


def _measure(op: str, data: np.ndarray) -> float:
    if op != "ties":
        return float(np.abs(data).max())
    greatest = np.fmax.reduce(data, None)
    return int((data == greatest).sum()) if abs(greatest) < np.inf else 0
