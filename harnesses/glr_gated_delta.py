"""fuzzkern's own gated DeltaNet, forward and backward, against its textbook recurrence."""

from typing import Any

from _members import BETA, HEAD_DECAY, Results, contract, packing

import fuzzkern as fk
from fuzzkern import glr


@fk.target(**contract(glr.textbook.gated_delta, g=HEAD_DECAY, beta=BETA))
def glr_gated_delta(**inputs: Any) -> Results:
    """Chunked gated DeltaNet in Triton, forward and backward."""
    return packing(glr.gated_delta, **inputs)
