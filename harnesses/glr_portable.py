"""The portable path of our GDN-2 in bfloat16, which `glr_bwd` allows the native path's rounding."""

from typing import Any

from _glr import PORTABLE_PRECISION, gdn2_contract
from torch import Tensor

import fuzzkern as fk
from fuzzkern import glr


@fk.target(**gdn2_contract(dtypes=["bfloat16"], precision=PORTABLE_PRECISION["bfloat16"]))
def glr_portable(**inputs: Any) -> tuple[Tensor, Tensor]:
    """Chunked GDN-2 in Triton, forced at every length in bfloat16, and held to tf32."""
    return glr.gdn2(**inputs, path="portable")
