"""The contract that the targets of GDN-2's restrictions share, ours and others'."""

from collections.abc import Callable
from functools import partial
from typing import Any

import _glr
from torch import Tensor

import fuzzkern as fk
from fuzzkern import glr

Results = tuple[Tensor, Tensor]
Operator = Callable[..., Results]

HEAD_DECAY = fk.tensor("B T H", transform=_glr.log_decay)
CHANNEL_DECAY = fk.tensor("B T H K", transform=_glr.log_decay)
BETA = fk.tensor("B T H", transform=_glr.gate)
CU_SEQLENS = fk.offsets("B*T", segments="B", optional=True)


def packing(
    operator: Operator, *, initial_state: Tensor | None, cu_seqlens: Tensor | None, **inputs: Any
) -> Results:
    """Calls `operator` on a batch of B sequences of T tokens or, with `cu_seqlens`, on those tokens
    as one row that is cut anywhere into B sequences. Either way there are B states."""
    if cu_seqlens is not None:
        tokens = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
        inputs |= {name: x.flatten(0, 1)[None] for name, x in tokens.items()}
    return operator(**inputs, initial_state=initial_state, cu_seqlens=cu_seqlens)


def as_gdn2(
    gdn2: Operator, g: Tensor | None = None, beta: Tensor | None = None, **inputs: Any
) -> Results:
    """Runs a member's inputs through a function with the signature of `gdn2`."""
    return packing(gdn2, g=g, b=beta, w=beta, **inputs)


def contract(textbook: Operator, **gates: Any) -> dict[str, Any]:
    """The arguments of `fk.target` for a member with this reference and these gates."""
    gdn2 = _glr.gdn2_inputs("B", "B")
    tensors = {name: gdn2[name] for name in "qkv"} | gates
    tensors["initial_state"] = gdn2["initial_state"]
    return {
        "reference": partial(packing, textbook),
        "fast_reference": partial(packing, partial(textbook, fused=True)),
        "witness": partial(as_gdn2, glr.reference.chunked),
        "inputs": {**tensors, "scale": gdn2["scale"], "cu_seqlens": CU_SEQLENS},
        "upstream": _glr.UPSTREAM,
        "dims": {"B": (1, 6), **_glr.DIMS},
        # A textbook reference holds several float64 tensors of this many elements.
        "where": lambda B, T, H, K, V: B * T * H * K * V <= 2**24,
        "nominal": {**_glr.NOMINAL, "B": 1, "T": 96},
        "grad": list(tensors),
        "out_dtype": _glr.OUT_DTYPE,
        "precision": _glr.PRECISION,
        "waive": _glr.WAIVE,
    }
