"""flash-linear-attention's chunked Kimi Delta Attention, forward and backward."""

from typing import Any

from _fla import contract, operator
from _members import BETA, CHANNEL_DECAY, Results, packing

import fuzzkern as fk
from fuzzkern import glr

chunk_kda = operator("kda", "chunk_kda")


@fk.target(**contract(glr.textbook.kda, g=CHANNEL_DECAY, beta=BETA))
def fla_kda(**inputs: Any) -> Results:
    """flash-linear-attention's chunk_kda."""
    return packing(chunk_kda, **inputs)
