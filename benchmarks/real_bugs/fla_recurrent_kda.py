"""flash-linear-attention's token-by-token Kimi Delta Attention, which has no backward pass."""

import torch
import torch.nn.functional as F
from fla.ops.kda import fused_recurrent_kda
from torch import Tensor

import fuzzkern as fk


def unit_norm(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1)


def reference(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None
) -> tuple[Tensor, Tensor]:
    batch, length, heads, width = k.shape
    state = k.new_zeros(batch, heads, width, v.shape[-1])
    state = state if initial_state is None else initial_state.to(k.dtype)
    outputs = []
    for t in range(length):
        key = k[:, t, :, :, None]
        state = state * g[:, t, :, :, None].exp()
        update = beta[:, t, :, None] * (v[:, t] - (key * state).sum(-2))
        state = state + key * update[:, :, None]
        outputs.append((q[:, t, :, :, None] * width**-0.5 * state).sum(-2))
    return torch.stack(outputs, 1), state


@fk.target(
    reference=reference,
    inputs={
        "q": fk.tensor("B T H K", transform=unit_norm),
        "k": fk.tensor("B T H K", transform=unit_norm),
        "v": fk.tensor("B T H V"),
        "g": fk.tensor("B T H K", transform=F.logsigmoid),
        "beta": fk.tensor("B T H", transform=torch.sigmoid),
        "initial_state": fk.tensor("B H K V", "float32", optional=True),
    },
    dims={"B": (1, 256), "T": (1, 2048), "H": (1, 32), "K": (1, 256), "V": (1, 512)},
    # The state is no input when it starts from zero, and the reference holds it in float64.
    where=lambda B, H, K, V: B * H * K * V <= 2**22,
    nominal={"B": 1, "T": 4, "H": 2, "K": 64, "V": 64},
    out_dtype=(None, "float32"),
)
def fla_recurrent_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """flash-linear-attention's fused_recurrent_kda."""
    return fused_recurrent_kda(
        q, k, v, g, beta, initial_state=initial_state, output_final_state=True
    )
