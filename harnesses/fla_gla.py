"""flash-linear-attention's chunked gated linear attention, forward and backward."""

from typing import Any

from _fla import contract, operator
from _members import CHANNEL_DECAY, Results, packing

import fuzzkern as fk
from fuzzkern import glr

chunk_gla = operator("gla", "chunk_gla")


@fk.target(**contract(glr.textbook.gla, g=CHANNEL_DECAY))
def fla_gla(**inputs: Any) -> Results:
    """flash-linear-attention's chunk_gla."""
    return packing(chunk_gla, **inputs)
