"""fuzzkern's own linear attention, forward and backward, against its textbook recurrence."""

from typing import Any

from _members import Results, contract, packing

import fuzzkern as fk
from fuzzkern import glr


@fk.target(**contract(glr.textbook.linear_attention))
def glr_linear_attention(**inputs: Any) -> Results:
    """Chunked linear attention in Triton, forward and backward."""
    return packing(glr.linear_attention, **inputs)
