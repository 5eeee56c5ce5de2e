"""fuzzkern's own chunked GDN-2, forward and backward, against the token-by-token recurrence.

The inputs are kept valid by transforms and not by ranges, so that NaN still reaches every one.
"""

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


@fk.target(
    reference=glr.reference.recurrent,
    fast_reference=glr.reference.recurrent_fused,
    witness=glr.reference.chunked,
    inputs={
        "q": fk.tensor("B T H K", transform=unit_norm),
        "k": fk.tensor("B T H K", transform=unit_norm),
        "v": fk.tensor("B T H V", transform=bounded),
        "g": fk.tensor("B T H K", transform=log_decay),
        "b": fk.tensor("B T H K", transform=gate),
        "w": fk.tensor("B T H V", transform=gate),
        "scale": fk.choice(None, 1.0, 0.25),
        "initial_state": fk.tensor("B H K V", "float32", optional=True, transform=bounded),
    },
    upstream=fk.gradient(transform=bounded),
    dims={"B": (0, 4), "T": (0, 2048), "H": (1, 8), "K": (1, 128), "V": (1, 128)},
    # The reference keeps two float64 states a token for its backward: 1 GiB at this bound.
    where=lambda B, T, H, K, V: B * T * H * K * V <= 2**26,
    nominal={"B": 1, "T": 128, "H": 1, "K": 16, "V": 16},
    grad=["q", "k", "v", "g", "b", "w", "initial_state"],
    out_dtype=("dtype", "float32"),
    precision={"float16": "tf32", "bfloat16": "tf32"},
    waive={"EXC-01:spread": "a chunk's tokens meet in matrix products, where 0 * NaN is NaN"},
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
