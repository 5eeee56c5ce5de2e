"""The portable path of our GDN-2 in bfloat16, which `glr_bwd` allows the native path's rounding."""

from typing import Any

from _glr import DIMS, NOMINAL, OUT_DTYPE, PORTABLE_PRECISION, UPSTREAM, WAIVE, fits, gdn2_inputs
from torch import Tensor

import fuzzkern as fk
from fuzzkern import glr


@fk.target(
    reference=glr.reference.recurrent,
    fast_reference=glr.reference.recurrent_fused,
    witness=glr.reference.chunked,
    inputs=gdn2_inputs("B", "B"),
    upstream=UPSTREAM,
    dtypes=["bfloat16"],
    dims={"B": (0, 4), **DIMS},
    where=fits,
    nominal={"B": 1, **NOMINAL},
    grad=["q", "k", "v", "g", "b", "w", "initial_state"],
    out_dtype=OUT_DTYPE,
    precision=PORTABLE_PRECISION["bfloat16"],
    waive=WAIVE,
)
def glr_portable(**inputs: Any) -> tuple[Tensor, Tensor]:
    """Chunked GDN-2 in Triton, forced at every length in bfloat16, and held to tf32."""
    return glr.gdn2(**inputs, path="portable")
