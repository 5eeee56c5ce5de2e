"""The RG-LRU operator: checks its arguments and joins its two kernels under autograd."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from fuzzkern.glr.autograd import DTYPES, check_interpreter
from fuzzkern.glr.lru_scan import lru_backward, lru_forward
from fuzzkern.glr.packing import count_sequences, read_lengths, safe_bounds

# Tokens and channels a tile. Chunks follow each other, so narrow tiles are what fills a GPU.
CHUNK, BLOCK = 32, 32


def rg_lru(
    x: Tensor,
    i: Tensor,
    g: Tensor,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Hawk's recurrence, `h = a h + sqrt(1 - a^2) (i x)` with `a = exp(g)`, for each channel.

    `x`, the input gate `i` and the log-decay `g <= 0` are `[B, T, D]`. `initial_state` is `[B, D]`,
    zero by default, and `cu_seqlens` is as for `gdn2`. Returns every h, typed as `x`, and the last
    one in float32. As in Griffin's code, the square root's derivative is clipped at 1,000, which
    changes the gradient of `g` only above -1.25e-7.
    """
    if x.dim() != 3:
        raise ValueError(f"x must have shape [B, T, D], not {tuple(x.shape)}")
    B, T, D = x.shape
    state_shape = (B if cu_seqlens is None else count_sequences(cu_seqlens, B, T), D)
    if initial_state is None:
        initial_state = x.new_zeros(state_shape, dtype=torch.float32)
    for name, tensor in {"x": x, "i": i, "g": g, "initial_state": initial_state}.items():
        shape = state_shape if name == "initial_state" else tuple(x.shape)
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")
        if tensor.dtype not in DTYPES:
            raise TypeError(f"{name} must be float32, float16 or bfloat16, not {tensor.dtype}")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")
    check_interpreter(x)
    bounds = None
    if cu_seqlens is not None:
        if cu_seqlens.is_cpu:
            read_lengths(cu_seqlens, T)
        bounds, valid = safe_bounds(cu_seqlens.to(x.device), T)
        initial_state = torch.where(valid, initial_state, torch.nan)
    keep = torch.is_grad_enabled() and any(t.requires_grad for t in (x, i, g, initial_state))
    return _RgLru.apply(keep, bounds, x, i, g, initial_state.float())


def _launch(kernel: Any, inputs: list[Tensor], *arguments: Tensor | int | None) -> None:
    x, *_, initial = inputs
    _, T, D = x.shape
    if initial.numel():
        with torch.cuda.device_of(x):
            grid = (len(initial) * triton.cdiv(D, BLOCK),)
            kernel[grid](*inputs, *arguments, T, D, CHUNK=CHUNK, BLOCK=BLOCK)


class _RgLru(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, keep: bool, bounds: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, *_, initial = inputs = [t.contiguous() for t in tensors]
        y, final = x.new_empty(x.shape), initial.new_empty(initial.shape)
        history = initial.new_empty(x.shape if keep else 1)
        _launch(lru_forward, inputs, bounds, y, final, history, int(keep))
        ctx.save_for_backward(bounds, history, *inputs)
        return y, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        bounds, history, *inputs = ctx.saved_tensors
        gradients = [t.new_empty(t.shape) for t in inputs]
        upstream = dy.contiguous(), d_final.contiguous()
        _launch(lru_backward, inputs, bounds, history, *upstream, *gradients)
        return None, None, *gradients
