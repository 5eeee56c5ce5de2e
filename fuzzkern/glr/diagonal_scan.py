"""The loop `s = decay * s + write` in float64 Triton, for references that are to be fast on a GPU.

It goes token by token and forms the eager loop's products, so NaN and Inf land in the same places.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

BLOCK = 128


@triton.jit(do_not_specialize=["T", "D", "backward"])
def diagonal_scan_kernel(
    decay_ptr: tl.tensor,
    write_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    states_ptr: tl.tensor,
    T: tl.tensor,
    D: tl.tensor,
    backward: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Going backward, a token's decay applies after its write and not before."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(D, BLOCK)
    sequence, channels = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    live = channels < D
    state = tl.load(initial_ptr + sequence * D + channels, live, 0.0)
    for step in range(T):
        at = (sequence * T + tl.where(backward != 0, T - 1 - step, step)) * D + channels
        decay = tl.load(decay_ptr + at, live, 0.0)
        state = tl.where(backward != 0, state, decay * state) + tl.load(write_ptr + at, live, 0.0)
        tl.store(states_ptr + at, state, live)
        state = tl.where(backward != 0, decay * state, state)


def diagonal_scan(decay: Tensor, write: Tensor, initial: Tensor) -> Tensor:
    """The state after each token. `write` is `[B, T, ...]` with T > 0, `decay` broadcasts to it,
    and `initial` is `[B, ...]`."""
    return _DiagonalScan.apply(decay.expand_as(write), write, initial)


def _launch(decay: Tensor, write: Tensor, initial: Tensor, backward: bool) -> Tensor:
    B, T, D = *write.shape[:2], write.shape[2:].numel()
    states = write.new_empty(write.shape, dtype=torch.float64)
    inputs = (x.double().contiguous() for x in (decay, write, initial))
    with torch.cuda.device_of(write):
        diagonal_scan_kernel[(B * triton.cdiv(D, BLOCK),)](
            *inputs, states, T, D, int(backward), BLOCK=BLOCK, enable_fp_fusion=False
        )
    return states


class _DiagonalScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, decay: Tensor, write: Tensor, initial: Tensor) -> Tensor:
        states = _launch(decay, write, initial, backward=False)
        ctx.save_for_backward(decay, initial, states)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        decay, initial, states = ctx.saved_tensors
        d_write = _launch(decay, d_states, torch.zeros_like(initial), backward=True)
        before = torch.cat([initial[:, None], states[:, :-1]], 1)
        return d_write * before, d_write, d_write[:, 0] * decay[:, 0]
