"""The reverse-state scan of our GDN-2 backward, alone, against autograd of the forward scan."""

import torch
from _glr import DIMS, PRECISION, WAIVE, bounded, log_decay, unit_norm
from torch import Tensor

import fuzzkern as fk
from fuzzkern.glr import stages


@torch.enable_grad()
def reference(
    read: Tensor,
    q_in: Tensor,
    k_out: Tensor,
    carry: Tensor,
    wy_e: Tensor | None,
    do: Tensor,
    d_final: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The scan is linear in the state and in `u`, so any values of those give their gradients."""
    do, C = do.to(d_final.dtype), read.shape[-1]
    wy_v = torch.zeros_like(do, requires_grad=True)
    states, outputs = [torch.zeros_like(d_final, requires_grad=True)], []
    if not do.numel():
        return d_final.clone(), carry[..., None] * d_final[:, None], do.clone()
    for n, start in enumerate(range(0, do.shape[1], C)):
        rows, q, k, u = (x[:, start : start + C].transpose(1, 2) for x in (read, q_in, k_out, wy_v))
        if wy_e is not None:
            u = u - wy_e[:, start : start + C].transpose(1, 2) @ states[-1]
        outputs.append(scale * (q @ states[-1] + rows[..., : u.shape[2]].tril() @ u))
        states.append(carry[:, n, :, :, None] * states[-1] + k.mT @ u)
    o = torch.cat(outputs, 2).transpose(1, 2)
    du, *d_states = torch.autograd.grad((o, states[-1]), (wy_v, *states), (do, d_final))
    return d_states[0], torch.stack(d_states[1:], 1), du


@fk.target(
    reference=reference,
    inputs={
        "read": fk.tensor("B T H C", "float32", transform=unit_norm),
        "q_in": fk.tensor("B T H K", "float32", transform=unit_norm),
        "k_out": fk.tensor("B T H K", "float32", transform=unit_norm),
        "carry": fk.tensor("B (T+C-1)//C H K", "float32", transform=lambda x: log_decay(x).exp()),
        # Small, as the inverse makes it in the operator, or the gradient would grow at each chunk.
        "wy_e": fk.tensor(
            "B T H K", "float32", optional=True, transform=lambda x: unit_norm(x) / 16
        ),
        "do": fk.tensor("B T H V", transform=bounded),
        "d_final": fk.tensor("B H K V", "float32", transform=bounded),
        "scale": fk.choice(0.25, 1.0),
    },
    dims={"B": (0, 4), **DIMS, "C": [64, 16]},
    nominal={"B": 1, "T": 128, "H": 1, "K": 16, "V": 16, "C": 64},
    out_dtype="float32",
    precision=PRECISION,
    waive=WAIVE,
)
def glr_reverse_scan(
    read: Tensor,
    q_in: Tensor,
    k_out: Tensor,
    carry: Tensor,
    wy_e: Tensor | None,
    do: Tensor,
    d_final: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The reverse-state scan of the chunked GDN-2 backward."""
    return stages.reverse_scan(read, q_in, k_out, carry, wy_e, do, d_final, scale)
