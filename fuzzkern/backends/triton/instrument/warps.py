"""Chooses how many warps run an instrumented kernel.

A probe costs several instructions for each lane that a thread holds, and the compiler's time goes
by the instructions. So the same blocks compile two to six times sooner for more threads.
"""

from __future__ import annotations

from typing import Any

from fuzzkern.backends.triton.instrument.generator import Probes
from fuzzkern.model.architectures import MOST_THREADS, WARP_SIZE

_LANES_A_THREAD = 4
_MOST_WITH_DOT = 16
"""Its accumulators need the registers that more warps would share."""
_COUNTS_ON_THREADS = ("atomic_", "volatile", "inline_asm")
"""A kernel that uses these may wait for other programs, or tell its threads apart."""


def warps_for(probes: Probes, options: Any) -> int:
    """No fewer than the kernel's own, and just those if their number could change what it does."""
    counts_on_threads = any(word.startswith(_COUNTS_ON_THREADS) for word in probes.words)
    if options.maxnreg or counts_on_threads or _may_reload_indices(probes):
        return options.num_warps
    lanes = max((kind.numel for kind in probes.pointer_types if kind.is_block()), default=1)
    most = _MOST_WITH_DOT if probes.words & {"dot", "dot_scaled"} else MOST_THREADS // WARP_SIZE
    return max(options.num_warps, min(lanes // (_LANES_A_THREAD * WARP_SIZE), most))


def _may_reload_indices(probes: Probes) -> bool:
    """Whether it reads and writes integers of one type. Another warp could read them too soon."""
    used: dict[str, set[str]] = {"read": set(), "write": set()}
    for (access, *_), kind in zip(probes.accesses, probes.pointer_types, strict=True):
        if not (element := kind.scalar.element_ty).is_floating():
            used[access].add(str(element))
    return bool(used["read"] & used["write"])
