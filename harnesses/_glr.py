"""What the targets of the GLR family share.

The inputs are kept valid by transforms and not by ranges, so that NaN still reaches every one.
"""

from typing import Any

import torch
from torch import Tensor

import fuzzkern as fk
from fuzzkern import glr

# The backward multiplies each token's upstream gradient by the values of the other tokens in its
# chunk before it applies keys and decay. That product must fit float32.
LARGEST = 1e15


def unit_norm(x: Tensor) -> Tensor:
    """NaN and Inf stay where they were put, and a zero vector stays zero."""
    norm = x.nan_to_num(0, 0, 0).norm(dim=-1, keepdim=True)
    return x / torch.where(norm > 0, norm, 1)


def log_decay(x: Tensor) -> Tensor:
    """Weak at the ordinary scale, so that the state outlives a chunk. Other scales are any size."""
    return -x.abs() / 32


def gate(x: Tensor) -> Tensor:
    return (x.abs() / 2).clamp(max=1)


def bounded(x: Tensor) -> Tensor:
    return torch.where(x.isfinite(), x.clamp(-LARGEST, LARGEST), x)


def fits(B: int, T: int, H: int, K: int, V: int) -> bool:
    """The reference keeps two float64 states a token for its backward: 1 GiB at this bound."""
    return B * T * H * K * V <= 2**26


def gdn2_inputs(batch: str, sequences: str) -> dict[str, Any]:
    return {
        "q": fk.tensor(f"{batch} T H K", transform=unit_norm),
        "k": fk.tensor(f"{batch} T H K", transform=unit_norm),
        "v": fk.tensor(f"{batch} T H V", transform=bounded),
        "g": fk.tensor(f"{batch} T H K", transform=log_decay),
        "b": fk.tensor(f"{batch} T H K", transform=gate),
        "w": fk.tensor(f"{batch} T H V", transform=gate),
        "scale": fk.choice(None, 1.0, 0.25),
        "initial_state": fk.tensor(
            f"{sequences} H K V", "float32", optional=True, transform=bounded
        ),
    }


DIMS = {"T": (0, 2048), "H": (1, 8), "K": (1, 128), "V": (1, 128)}
NOMINAL = {"T": 128, "H": 1, "K": 16, "V": 16}
UPSTREAM = fk.gradient(transform=bounded)
OUT_DTYPE = ("dtype", "float32")
PORTABLE_PRECISION = {"float16": "tf32", "bfloat16": "tf32"}
# On Hopper and Blackwell bfloat16 takes the native path, where two operands are bfloat16.
PRECISION = {**PORTABLE_PRECISION, "bfloat16": "bfloat16"}
WAIVE = {"EXC-01:spread": "a chunk's tokens meet in matrix products, where 0 * NaN is NaN"}


def gdn2_contract(**changes: Any) -> dict[str, Any]:
    """The arguments of `fk.target` for GDN-2 on a batch, with some of them changed."""
    return {
        "reference": glr.reference.recurrent,
        "fast_reference": glr.reference.recurrent_fused,
        "witness": glr.reference.chunked,
        "inputs": gdn2_inputs("B", "B"),
        "upstream": UPSTREAM,
        "dims": {"B": (0, 4), **DIMS},
        "where": fits,
        "nominal": {"B": 1, **NOMINAL},
        "grad": ["q", "k", "v", "g", "b", "w", "initial_state"],
        "out_dtype": OUT_DTYPE,
        "precision": PRECISION,
        "waive": WAIVE,
    } | changes
