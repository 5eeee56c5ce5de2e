"""The GDN-2 operator: checks its arguments and runs the kernels under autograd."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from fuzzkern.glr.packing import count_sequences, read_lengths, safe_bounds
from fuzzkern.glr.paths import Passes, Path, native_form, passes_for
from fuzzkern.glr.plan import MAX_CHANNELS, PITCH, Plan

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    b: Tensor | None,
    w: Tensor | None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    path: Path = "auto",
) -> tuple[Tensor, Tensor]:
    """Run the GDN-2 recurrence, which `reference.recurrent` spells out.

    `q`, `k`, the log-decay `g <= 0` and the erase gate `b` are `[B, T, H, K]`. `v` and the write
    gate `w` are `[B, T, H, V]`. Each of `g`, `b` and `w` may also be `[B, T, H]`, one value a head,
    or `None`: no decay, no erasing, and a full write. `initial_state` is `[B, H, K, V]`, zero by
    default, and `scale` defaults to `K ** -0.5`. Returns the outputs, shaped and typed as `v`, and
    the final state in float32.

    `cu_seqlens` packs N sequences into a batch of 1: it holds their N + 1 boundaries, from 0 to T,
    and the states are then `[N, H, K, V]`. Bad boundaries on the CPU raise `ValueError`. Those on a
    GPU are not waited for, and make every output NaN.

    `path` chooses the kernels. "auto" takes the native ones for bfloat16 on Hopper and Blackwell,
    and the portable ones elsewhere. "portable" and "native" force either, and "sm_90" and "sm_100"
    one form of the native ones, which is of use on a CPU.
    """
    if k.dim() != 4 or v.dim() != 4:
        raise ValueError(f"k and v must have 4 dimensions, not {k.dim()} and {v.dim()}")
    bounds, valid = (None, None) if cu_seqlens is None else checked_bounds(cu_seqlens, k)
    plan = Plan.of(k, v, bounds)
    check_channels(plan)
    keys, values, heads = plan.key_shape, plan.value_shape, plan.key_shape[:3]
    check_tensor(plan, "q", q, keys)
    check_tensor(plan, "k", k, keys)
    check_tensor(plan, "v", v, values)
    check_tensor(plan, "g", g, keys, heads)
    check_tensor(plan, "b", b, keys, heads)
    check_tensor(plan, "w", w, values, heads)
    check_tensor(plan, "initial_state", initial_state, plan.state_shape)
    if initial_state is None:
        initial_state = v.new_zeros(plan.state_shape, dtype=torch.float32)
    if valid is not None:
        initial_state = torch.where(valid, initial_state, torch.nan)
    form = native_form(path, plan, q, k, v)
    check_interpreter(v)
    if form is None:
        g = torch.zeros_like(k) if g is None else g
        gates = (_per_channel(g, k), _per_channel(b, k), _per_channel(w, v))
    else:
        g = k.new_zeros(heads) if g is None else g
        gates = (_widened(g), _widened(b), _widened(w))
    scale = plan.key_dim**-0.5 if scale is None else float(scale)
    return _Gdn2.apply(passes_for(form, plan, scale), q, k, v, *gates, initial_state.float())


def checked_bounds(cu_seqlens: Tensor, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """The boundaries for the kernels, and whether they were valid, if only the device knows."""
    batch, length = like.shape[:2]
    count_sequences(cu_seqlens, batch, length)
    if cu_seqlens.is_cpu:
        read_lengths(cu_seqlens, length)
        return cu_seqlens.to(like.device, torch.int64, copy=True), None
    if cu_seqlens.device != like.device:
        raise ValueError(
            f"cu_seqlens is on {cu_seqlens.device}, but the inputs are on {like.device}"
        )
    return safe_bounds(cu_seqlens, length)


def check_interpreter(tensor: Tensor) -> None:
    if tensor.is_cuda or triton.knobs.runtime.interpret:
        return
    try:
        triton.runtime.driver.active.get_current_target()
    except RuntimeError:
        raise ValueError(
            "there is no GPU; to run on a CPU, set TRITON_INTERPRET=1 and call"
            " fuzzkern.backends.triton.install() before importing fuzzkern.glr"
        ) from None


def check_channels(plan: Plan) -> None:
    if not (1 <= plan.key_dim <= MAX_CHANNELS and 1 <= plan.value_dim <= MAX_CHANNELS):
        raise ValueError(
            f"K and V must be from 1 to {MAX_CHANNELS}, not {plan.key_dim} and {plan.value_dim}"
        )


def check_tensor(plan: Plan, name: str, tensor: Tensor | None, *shapes: tuple[int, ...]) -> None:
    if tensor is None:
        return
    if tensor.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have shape {wanted}, not {tuple(tensor.shape)}")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {tensor.dtype}")
    if tensor.device != plan.device:
        raise ValueError(f"{name} is on {tensor.device}, but the values are on {plan.device}")


def _widened(gate: Tensor | None) -> Tensor | None:
    """A head's gate in float32, so that its channels' gradients are summed before any rounding."""
    return gate if gate is None or gate.dim() == 4 else gate.float()


def _per_channel(gate: Tensor | None, like: Tensor) -> Tensor | None:
    gate = _widened(gate)
    return gate if gate is None or gate.dim() == 4 else gate[..., None].expand_as(like)


def dense(tensor: Tensor) -> Tensor:
    """Contiguous, and aligned too: Triton compiles anew for each mix of pointer alignments."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def padded(tensor: Any) -> Any:
    """`dense`, with zeros after any channels up to a multiple of `PITCH`. None stays None."""
    if tensor is None:
        return None
    missing = -tensor.shape[-1] % PITCH if tensor.dim() == 4 else 0
    return dense(F.pad(tensor, (0, missing)) if missing else tensor)


def trimmed(tensor: Any, channels: int) -> Any:
    """The reverse of `padded`."""
    if tensor is None or tensor.dim() < 4 or tensor.shape[-1] == channels:
        return tensor
    return tensor[..., :channels].clone(memory_format=torch.contiguous_format)


class _Gdn2(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *tensors: Any) -> tuple[Tensor, Tensor]:
        inputs, initial = tuple(map(padded, tensors[:-1])), dense(tensors[-1])
        with torch.cuda.device_of(initial):
            o, final, saved = passes.forward(inputs, initial)
        ctx.save_for_backward(*inputs, *saved)
        ctx.passes = passes
        ctx.set_materialize_grads(False)
        return trimmed(o, passes.plan.value_dim), final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor | None, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, g, b, w, *saved = ctx.saved_tensors
        plan = ctx.passes.plan
        o_unused = do is None
        if do is None:
            # q reaches only o. A zero gradient alone would still let a NaN in q into the others.
            do, q = torch.zeros_like(v), torch.zeros_like(q)
        if d_final is None:
            d_final = v.new_zeros(plan.state_shape, dtype=torch.float32)
        do, d_final = padded(do), dense(d_final)

        inputs = (q, k, v, g, b, w)
        dq, dk, dv, dg, db, dw, d_initial = ctx.passes.backward(
            inputs, saved, do, d_final, o_unused
        )
        dq, dk, dg, db = (trimmed(x, plan.key_dim) for x in (q if o_unused else dq, dk, dg, db))
        dv, dw = (trimmed(x, plan.value_dim) for x in (dv, dw))
        return None, dq, dk, dv, dg, db, dw, d_initial
