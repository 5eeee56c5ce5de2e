"""References for GDN-2, in any floating dtype and with the signature of `gdn2`.

`recurrent` is the definition and `chunked` is the kernels' algorithm, both in plain PyTorch.
`recurrent_fused` is the definition made fast on a GPU.
"""

import torch
from torch import Tensor

from fuzzkern.glr.token_scan import token_scan
from fuzzkern.glr.witness import chunked

__all__ = ["chunked", "recurrent", "recurrent_fused"]


def recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One token at a time. Both results have the dtype of `v`."""
    B, T, H, K = k.shape
    V = v.shape[-1]
    scale = K**-0.5 if scale is None else scale
    state = v.new_zeros(B, H, K, V) if initial_state is None else initial_state.to(v.dtype)
    if T == 0:
        return v.clone(), state.clone()

    def by_token(x: Tensor, *shape: int) -> tuple[Tensor, ...]:
        return x.to(v.dtype).transpose(0, 1).reshape(T, B * H, *shape).unbind()

    state = state.reshape(B * H, K, V)
    outputs = []
    for query, key, decay, erase, write in zip(
        by_token(q, 1, K),
        by_token(k, K, 1),
        by_token(g.exp(), K, 1),
        by_token(b * k, 1, K),
        by_token(w * v, 1, V),
        strict=True,
    ):
        state = decay * state
        state = state + key * (write - erase.bmm(state))
        outputs.append(query.bmm(state))
    o = torch.stack(outputs).view(T, B, H, V).transpose(0, 1)
    return scale * o, state.view(B, H, K, V)


def recurrent_fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`recurrent` with its loop in one Triton kernel, if `v` is float64. Differentiable once."""
    B, T, H, K = k.shape
    if T == 0 or v.dtype != torch.float64:
        return recurrent(q, k, v, g, b, w, scale=scale, initial_state=initial_state)
    scale = K**-0.5 if scale is None else scale
    state = v.new_zeros(B, H, K, v.shape[-1]) if initial_state is None else initial_state
    o, final = token_scan(q, k, g.exp(), b * k, w * v, state)
    return scale * o, final
