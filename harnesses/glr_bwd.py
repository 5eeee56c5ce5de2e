"""fuzzkern's own chunked GDN-2, forward and backward, against the token-by-token recurrence."""

from _glr import DIMS, NOMINAL, OUT_DTYPE, PRECISION, UPSTREAM, WAIVE, fits, gdn2_inputs
from torch import Tensor

import fuzzkern as fk
from fuzzkern import glr


@fk.target(
    reference=glr.reference.recurrent,
    fast_reference=glr.reference.recurrent_fused,
    witness=glr.reference.chunked,
    inputs=gdn2_inputs("B", "B"),
    upstream=UPSTREAM,
    dims={"B": (0, 4), **DIMS},
    where=fits,
    nominal={"B": 1, **NOMINAL},
    grad=["q", "k", "v", "g", "b", "w", "initial_state"],
    out_dtype=OUT_DTYPE,
    precision=PRECISION,
    waive=WAIVE,
)
def glr_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Chunked GDN-2 in Triton, forward and backward."""
    return glr.gdn2(q, k, v, g, b, w, scale=scale, initial_state=initial_state)
