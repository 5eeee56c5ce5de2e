"""fuzzkern's own RG-LRU, forward and backward, against its textbook recurrence."""

from functools import partial
from typing import Any

from _glr import OUT_DTYPE, gate, log_decay
from _members import CU_SEQLENS, Results, packing

import fuzzkern as fk
from fuzzkern import glr


@fk.target(
    reference=partial(packing, glr.textbook.rg_lru),
    fast_reference=partial(packing, partial(glr.textbook.rg_lru, fused=True)),
    inputs={
        "x": fk.tensor("B T D"),
        "i": fk.tensor("B T D", transform=gate),
        "g": fk.tensor("B T D", transform=log_decay),
        "initial_state": fk.tensor("B D", "float32", optional=True),
        "cu_seqlens": CU_SEQLENS,
    },
    dims={"B": (1, 8), "T": (0, 4096), "D": (1, 4096)},
    nominal={"B": 2, "T": 48, "D": 32},
    grad=["x", "i", "g", "initial_state"],
    out_dtype=OUT_DTYPE,
    waive={"EXC-01:spread": "a run of decays that underflows to 0 makes NaN of an infinite state"},
)
def glr_rg_lru(**inputs: Any) -> Results:
    """Hawk's RG-LRU in Triton, forward and backward."""
    return packing(glr.rg_lru, **inputs)
