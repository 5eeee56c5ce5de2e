"""fuzzkern's own Kimi Delta Attention, forward and backward, against its textbook recurrence."""

from typing import Any

from _members import BETA, CHANNEL_DECAY, Results, contract, packing

import fuzzkern as fk
from fuzzkern import glr


@fk.target(**contract(glr.textbook.kda, g=CHANNEL_DECAY, beta=BETA))
def glr_kda(**inputs: Any) -> Results:
    """Chunked Kimi Delta Attention in Triton, forward and backward."""
    return packing(glr.kda, **inputs)
