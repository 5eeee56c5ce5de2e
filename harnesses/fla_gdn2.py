"""flash-linear-attention's chunked GDN-2, forward and backward."""

from functools import partial
from typing import Any

import _cumulative
from _fla import contract, operator
from _glr import gate
from _members import CHANNEL_DECAY, Results, packing

import fuzzkern as fk
from fuzzkern import glr

chunk_gdn2 = operator("gdn2", "chunk_gdn2")

GATES = {
    "g": CHANNEL_DECAY,
    "b": fk.tensor("B T H K", transform=lambda x: 2 * gate(x)),  # Documented as 0 to 2.
    "w": fk.tensor("B T H V", transform=gate),
}
FORMS: dict[str, Any] = {
    "fast_reference": partial(packing, glr.reference.recurrent_fused),
    "witness": partial(packing, _cumulative.chunked),
}


@fk.target(**contract(glr.reference.recurrent, **GATES) | FORMS)
def fla_gdn2(**inputs: Any) -> Results:
    """flash-linear-attention's chunk_gdn2."""
    return packing(chunk_gdn2, **inputs)
