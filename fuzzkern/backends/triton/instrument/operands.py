"""Instructions that note the values of a kernel's formulas, in three of its programs."""

from __future__ import annotations

import functools
import math
from typing import Any

import triton.language as tl

from fuzzkern.backends.triton.instrument.emit import Emitter
from fuzzkern.backends.triton.source import constant_number
from fuzzkern.model.formulas import FIRST, LAST, LEAVES, MEASURES, SECOND, TURNS, UNKNOWN, Node

_MAGNITUDE_BITS = 2**31 - 1


def words_of_program(emit: Emitter, words: Any) -> Any:
    """The address of this program's first word. `layout.WORDS_A_NODE` says whose each word is."""
    semantic = emit.semantic
    ids = [emit.call(tl.program_id, axis) for axis in range(3)]
    lasts = [semantic.sub(emit.call(tl.num_programs, axis), 1, False) for axis in range(3)]
    seconds = [emit.call(tl.minimum, last, 1) for last in lasts]
    turn: Any = 8 * len(TURNS)
    for which, program in ((SECOND, seconds), (LAST, lasts), (FIRST, [semantic.to_tensor(0)] * 3)):
        is_it = functools.reduce(semantic.and_, map(semantic.equal, ids, program))
        turn = emit.call(tl.where, is_it, 8 * which, turn)
    return emit.add(words, turn)


def noted(emit: Emitter, node: Node, value: Any) -> Any:
    """The scalar or the Python number to note for the node. None if there is nothing to say."""
    is_tensor = isinstance(value, tl.tensor)
    if node.op in MEASURES:
        is_float = is_tensor and value.dtype.is_floating() and not value.dtype.is_fp8()
        return _measure(emit, node.op, value) if is_float else None
    if is_tensor and not (value.type.is_block() or value.dtype.is_ptr() or value.dtype.is_fp8()):
        return value
    number = UNKNOWN if is_tensor else constant_number(value)
    # A parameter shows that its function ran, whatever it holds.
    return None if math.isnan(number) and node.op in LEAVES and node.op != "parameter" else number


def word(emit: Emitter, value: Any) -> Any:
    """A float64 with its bits inverted, so that memory which is still zero holds no value."""
    semantic = emit.semantic
    if isinstance(value, tl.tensor):
        if value.dtype.is_floating() and not value.dtype.is_fp64():
            value = semantic.cast(value, tl.float32)
        value = semantic.cast(value if value.dtype.is_floating() else emit.wide(value), tl.float64)
    else:
        value = tl.tensor(emit.builder.get_fp64(float(value)), tl.float64)
    return semantic.xor_(semantic.bitcast(value, tl.int64), emit.wide(-1))


def _measure(emit: Emitter, op: str, block: Any) -> Any:
    semantic, builder = emit.semantic, emit.builder
    block = semantic.cast(block, tl.float32)
    if op == "ties":
        greatest = emit.fold(block, builder.create_maxnumf)
        count = emit.fold(
            semantic.cast(semantic.equal(block, greatest), tl.int32), builder.create_add
        )
        is_finite = semantic.less_than(emit.call(tl.abs, greatest), semantic.to_tensor(math.inf))
        return emit.call(tl.where, is_finite, count, 0)
    # As integers, magnitudes keep their order, and NaN is the greatest.
    bits = semantic.and_(semantic.bitcast(block, tl.int32), semantic.to_tensor(_MAGNITUDE_BITS))
    return semantic.bitcast(emit.fold(bits, builder.create_maxsi), tl.float32)
