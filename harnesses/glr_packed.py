"""fuzzkern's own chunked GDN-2 on packed sequences, against the recurrence on each one alone."""

from _glr import DIMS, NOMINAL, fits, gdn2_contract, gdn2_inputs
from torch import Tensor

import fuzzkern as fk
from fuzzkern import glr


@fk.target(
    **gdn2_contract(
        inputs={**gdn2_inputs("1", "N"), "cu_seqlens": fk.offsets("T", segments="N")},
        dims={"N": (1, 12), **DIMS},
        where=lambda T, H, K, V: fits(1, T, H, K, V),
        nominal={"N": 2, **NOMINAL},
    )
)
def glr_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor]:
    """Chunked GDN-2 in Triton on packed sequences, forward and backward."""
    return glr.gdn2(
        q, k, v, g, b, w, scale=scale, initial_state=initial_state, cu_seqlens=cu_seqlens
    )
