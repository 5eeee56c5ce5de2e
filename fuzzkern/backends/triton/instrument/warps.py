"""Chooses how many warps run an instrumented kernel.

A probe costs several instructions for each lane that a thread holds, and the compiler's time goes
by the instructions. So the same blocks compile two to six times sooner for more threads.
"""

from __future__ import annotations

import math
import re
from typing import Any

from fuzzkern.backends.triton.instrument.generator import Probes
from fuzzkern.model.architectures import MOST_THREADS, WARP_SIZE

_LANES_A_THREAD = 4
_COUNTS_ON_THREADS = ("atomic_", "volatile", "inline_asm")
"""A kernel that uses these may wait for other programs, or tell its threads apart."""
_DOT = re.compile(r"= tt\.dot.*")
_RESULT_SHAPE, _SPLIT_PRECISION = re.compile(r"-> tensor<((?:\d+x)+)"), re.compile(r"= \w+x[36]\b")
_MOST_WITH_DOT, _PRODUCTS_A_WARP = 16, 256
"""An accumulator needs the registers that more warps would share, and a warp needs a tile of it."""


def warps_for(module: Any, probes: Probes, options: Any) -> int:
    """No fewer than the kernel's own, and just those if their number could change what it does.

    `module` is the instrumented kernel, with its calls inlined.
    """
    counts_on_threads = any(word.startswith(_COUNTS_ON_THREADS) for word in probes.words)
    if options.maxnreg or counts_on_threads or _may_reload_indices(probes):
        return options.num_warps
    lanes = max((kind.numel for kind in probes.pointer_types if kind.is_block()), default=1)
    wanted = lanes // (_LANES_A_THREAD * WARP_SIZE)
    return max(options.num_warps, min(wanted, _most_warps(_DOT.findall(str(module)))))


def _most_warps(dots: list[str]) -> int:
    """0 for several products: on Hopper, Triton's code for those can fault with further warps."""
    if not dots:
        return MOST_THREADS // WARP_SIZE
    if dots[1:] or _SPLIT_PRECISION.search(dots[0]) or not (shape := _RESULT_SHAPE.search(dots[0])):
        return 0
    elements = math.prod(map(int, shape[1].split("x")[:-1]))
    return min(elements // _PRODUCTS_A_WARP, _MOST_WITH_DOT)


def _may_reload_indices(probes: Probes) -> bool:
    """Whether it reads and writes integers of one type. Another warp could read them too soon."""
    used: dict[str, set[str]] = {"read": set(), "write": set()}
    for (access, *_), kind in zip(probes.accesses, probes.pointer_types, strict=True):
        if not (element := kind.scalar.element_ty).is_floating():
            used[access].add(str(element))
    return bool(used["read"] & used["write"])
