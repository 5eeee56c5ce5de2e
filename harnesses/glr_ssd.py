"""fuzzkern's own SSD (Mamba-2), forward and backward, against its textbook recurrence."""

from typing import Any

from _members import HEAD_DECAY, Results, contract, packing

import fuzzkern as fk
from fuzzkern import glr


@fk.target(**contract(glr.textbook.ssd, g=HEAD_DECAY))
def glr_ssd(**inputs: Any) -> Results:
    """Chunked SSD (Mamba-2) in Triton, forward and backward."""
    return packing(glr.ssd, **inputs)
