"""flash-linear-attention's chunked gated delta rule, forward and backward."""

import importlib
import importlib.util
from typing import Any

from _fla import contract, operator
from _members import BETA, HEAD_DECAY, Results, packing

import fuzzkern as fk
from fuzzkern import glr

chunk_gated_delta_rule = operator("gated_delta_rule", "chunk_gated_delta_rule")


def refuses_backward() -> bool:
    """The library raises where Triton miscompiles it, unless tilelang can stand in."""
    flags = vars(importlib.import_module("fla.utils"))
    on_hopper, mended = flags.get("IS_NVIDIA_HOPPER"), flags.get("TRITON_ABOVE_3_7_1", True)
    return bool(on_hopper) and not mended and importlib.util.find_spec("tilelang") is None


def fla_gated_delta(**inputs: Any) -> Results:
    """flash-linear-attention's chunk_gated_delta_rule."""
    return packing(chunk_gated_delta_rule, **inputs)


declared = contract(glr.textbook.gated_delta, g=HEAD_DECAY, beta=BETA)
if refuses_backward():
    # Counted as refusals, the cases with gradients would lose their forward checks too.
    declared["grad"] = []
    fla_gated_delta.__doc__ = (
        "flash-linear-attention's chunk_gated_delta_rule, forward only:"
        " on Hopper its backward needs Triton 3.7.1 or tilelang."
    )
fla_gated_delta = fk.target(**declared)(fla_gated_delta)
