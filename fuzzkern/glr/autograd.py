"""The GDN-2 operator: checks its arguments and joins the six kernels under autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fuzzkern.glr.plan import MAX_CHANNELS, Plan
from fuzzkern.glr.reverse_scan import reverse_scan
from fuzzkern.glr.scores import Scores, chunk_scores
from fuzzkern.glr.scores_vjp import scores_vjp
from fuzzkern.glr.state_scan import state_scan
from fuzzkern.glr.wy import wy_form
from fuzzkern.glr.wy_vjp import wy_vjp

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def gdn2(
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
    """Run the GDN-2 recurrence, which `reference.recurrent` spells out.

    `q`, `k`, the log-decay `g <= 0` and the erase gate `b` are `[B, T, H, K]`. `v` and the write
    gate `w` are `[B, T, H, V]`. `initial_state` is `[B, H, K, V]`, zero by default, and `scale`
    defaults to `K ** -0.5`. Returns the outputs, shaped and typed as `v`, and the final state in
    float32.
    """
    if k.dim() != 4 or v.dim() != 4:
        raise ValueError(f"k and v must have 4 dimensions, not {k.dim()} and {v.dim()}")
    plan = Plan.of(k, v)
    if initial_state is None:
        initial_state = v.new_zeros(plan.state_shape, dtype=torch.float32)
    _check(plan, {"q": q, "k": k, "v": v, "g": g, "b": b, "w": w, "initial_state": initial_state})
    scale = plan.key_dim**-0.5 if scale is None else float(scale)
    return _Gdn2.apply(q, k, v, g, b, w, initial_state.float(), scale)


def _check(plan: Plan, tensors: dict[str, Tensor]) -> None:
    if not (1 <= plan.key_dim <= MAX_CHANNELS and 1 <= plan.value_dim <= MAX_CHANNELS):
        raise ValueError(
            f"K and V must be from 1 to {MAX_CHANNELS}, not {plan.key_dim} and {plan.value_dim}"
        )
    shapes = {"v": plan.value_shape, "w": plan.value_shape, "initial_state": plan.state_shape}
    for name, tensor in tensors.items():
        shape = shapes.get(name, plan.key_shape)
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")
        if tensor.dtype not in DTYPES:
            raise TypeError(f"{name} must be float32, float16 or bfloat16, not {tensor.dtype}")
        if tensor.device != plan.device:
            raise ValueError(f"{name} is on {tensor.device}, but v is on {plan.device}")


def _packed(tensor: Tensor) -> Tensor:
    """Contiguous, and aligned too: Triton compiles anew for each mix of pointer alignments."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class _Gdn2(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, scale = arguments
        q, k, v, g, b, w, initial = map(_packed, tensors)
        plan = Plan.of(k, v)
        with torch.cuda.device_of(v):
            scores = chunk_scores(plan, q, k, g, b)
            inverse, wy_e, wy_v = wy_form(plan, scores.erase, scores.e_in, v, w)
            o, final, states, u = state_scan(plan, scores, wy_e, wy_v, initial, scale)
        ctx.save_for_backward(q, k, v, g, b, w, inverse, wy_e, states, u, *scores)
        ctx.scale = scale
        ctx.set_materialize_grads(False)
        return o, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor | None, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, g, b, w, inverse, wy_e, states, u, *rest = ctx.saved_tensors
        plan, scores, scale = Plan.of(k, v), Scores(*rest), ctx.scale
        o_unused = do is None
        if do is None:
            # q reaches only o. A zero gradient alone would still let a NaN in q into the others.
            do, q = torch.zeros_like(v), torch.zeros_like(q)
            scores = scores._replace(
                read=torch.zeros_like(scores.read), q_in=torch.zeros_like(scores.q_in)
            )
        if d_final is None:
            d_final = v.new_zeros(plan.state_shape, dtype=torch.float32)
        do, d_final = _packed(do), _packed(d_final)

        d_initial, d_states, du = reverse_scan(plan, scores, wy_e, do, d_final, scale)
        wy = wy_vjp(plan, inverse, u, v, w, du, do, scale)
        dq, dk, dg, db = scores_vjp(plan, (q, k, g, b), states, u, d_states, do, wy, scale)
        if o_unused:
            dq.zero_()
        return dq, dk, wy.dv, dg, db, wy.dw, d_initial, None
