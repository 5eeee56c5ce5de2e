"""The WY VJP of our GDN-2 backward, alone, against autograd of the equation that `u` solves."""

import torch
import torch.nn.functional as F
from _glr import DIMS, PRECISION, WAIVE, bounded, gate, unit_norm
from torch import Tensor

import fuzzkern as fk
from fuzzkern.glr import stages


@torch.enable_grad()
def reference(
    inverse: Tensor, u: Tensor, v: Tensor, w: Tensor, du: Tensor, do: Tensor, scale: float
) -> tuple[Tensor, ...]:
    """Changes in z and erase change the solution of `(I + erase) u = z` by `inverse (z - erase u)`.

    That is linear in both, as `o` is in `read`, so any values of them give their gradients.
    """
    T, C = u.shape[1], inverse.shape[-1]
    N = -(-T // C)

    def by_chunk(x: Tensor) -> Tensor:
        x = F.pad(x.to(u.dtype), (0, 0, 0, 0, 0, N * C - T))
        return x.unflatten(1, (N, C)).transpose(2, 3)

    def mirrored(x: Tensor) -> Tensor:
        x = x.tril() + x.tril(-1).mT
        return x.transpose(2, 3).flatten(1, 2)[:, :T]

    v, w = v.detach().requires_grad_(), w.detach().requires_grad_()
    z = w * v
    inverse = by_chunk(inverse).tril(-1) + torch.eye(C, dtype=u.dtype, device=u.device)
    read, erase = (torch.zeros_like(inverse, requires_grad=True) for _ in range(2))
    changes = (inverse @ (by_chunk(z) - erase @ by_chunk(u)), scale * (read @ by_chunk(u)))
    upstream = (by_chunk(du), by_chunk(do))
    *tokens, d_read, d_erase = torch.autograd.grad(changes, (v, w, z, read, erase), upstream)
    return *tokens, mirrored(d_read), mirrored(d_erase)


@fk.target(
    reference=reference,
    inputs={
        "inverse": fk.tensor("B T H C", "float32", transform=unit_norm),
        "u": fk.tensor("B T H V", "float32", transform=bounded),
        "v": fk.tensor("B T H V", transform=bounded),
        "w": fk.tensor("B T H V", transform=gate),
        "du": fk.tensor("B T H V", "float32", transform=bounded),
        "do": fk.tensor("B T H V", transform=bounded),
        "scale": fk.choice(0.25, 1.0),
    },
    dims={"B": (0, 4), **{name: DIMS[name] for name in "THV"}, "C": [64, 16]},
    nominal={"B": 1, "T": 128, "H": 1, "V": 16, "C": 64},
    out_dtype=("dtype", "dtype", "float32", "float32", "float32"),
    precision=PRECISION,
    waive=WAIVE,
)
def glr_wy_vjp(
    inverse: Tensor, u: Tensor, v: Tensor, w: Tensor, du: Tensor, do: Tensor, scale: float
) -> tuple[Tensor, ...]:
    """The VJP of the WY form and its triangular inverse, in the chunked GDN-2 backward."""
    return stages.wy_vjp(inverse, u, v, w, du, do, scale)
