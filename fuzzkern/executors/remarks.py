"""Observations about a reference that are no finding, but that limit what a pass means."""

from __future__ import annotations

import math

from fuzzkern.model import places
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.memory import read_all
from fuzzkern.runtime.reference.expected import Expected

_PASSES = "from finite inputs, so a kernel that does too passes unless ensures= forbids it"
MINTS_NAN, MINTS_INF = f"the reference makes NaN {_PASSES}", f"the reference makes Inf {_PASSES}"


def minted(call: Call, expected: Expected) -> str:
    """`MINTS_NAN` or `MINTS_INF` if that is so on this call, and otherwise nothing."""
    outputs = [want for place, want in expected.results.items() if not places.is_gradient(place)]
    if all(read_all([want.isfinite().all() for want in outputs])):
        return ""
    scalars = (value for value in call.arguments.values() if isinstance(value, float))
    finite = [operand.values.double().isfinite().all() for _, operand in call.operands()]
    if not (all(map(math.isfinite, scalars)) and all(read_all(finite))):
        return ""
    return MINTS_NAN if any(want.isnan().any() for want in outputs) else MINTS_INF
