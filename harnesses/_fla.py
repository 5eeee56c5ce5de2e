"""The contract that the flash-linear-attention targets share."""

import importlib
from functools import partial
from typing import Any

import _cumulative
import _members
from _members import Operator


def operator(module: str, name: str) -> Operator:
    """`fla.ops.MODULE.NAME`, made to return its final state."""
    try:
        found = getattr(importlib.import_module(f"fla.ops.{module}"), name)
    except ModuleNotFoundError as error:
        needs = "needs flash-linear-attention 0.6 or later: pip install 'fuzzkern[fla-core]'"
        raise ImportError(f"{needs} ({error})") from None
    return partial(found, output_final_state=True)


def contract(textbook: Operator, **gates: Any) -> dict[str, Any]:
    """The arguments of `fk.target`: as for our own member, with another witness and sizes."""
    return _members.contract(textbook, **gates) | {
        "witness": partial(_members.as_gdn2, _cumulative.chunked),
        # A dozen kernels are compiled anew for each H, K and V. 40 fills no tile, and 128 two.
        "dims": {"B": (1, 6), "T": (1, 2048), "H": [2], "K": [40, 128], "V": [40, 128]},
        "nominal": {"B": 1, "T": 96, "K": 40, "V": 40},
        # What one kernel leaves for the next has the working dtype, and goes into a dot.
        "precision": {"float32": "tf32", "float16": "float16", "bfloat16": "bfloat16"},
    }
