"""fuzzkern's own gated linear attention, forward and backward, against its textbook recurrence."""

from typing import Any

from _members import CHANNEL_DECAY, Results, contract, packing

import fuzzkern as fk
from fuzzkern import glr


@fk.target(**contract(glr.textbook.gla, g=CHANNEL_DECAY))
def glr_gla(**inputs: Any) -> Results:
    """Chunked gated linear attention in Triton, forward and backward."""
    return packing(glr.gla, **inputs)
