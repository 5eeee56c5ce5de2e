"""fuzzkern's own chunked GDN-2, forward and backward, against the token-by-token recurrence."""

from _glr import gdn2_contract
from torch import Tensor

import fuzzkern as fk
from fuzzkern import glr


@fk.target(**gdn2_contract())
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
