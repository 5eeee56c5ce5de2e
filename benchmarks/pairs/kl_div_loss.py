"""KL divergence from log-probabilities to target probabilities, averaged over the batch.

Bug: the backward kernel takes the loss for the last node of the graph, and leaves out the upstream
gradient. Trigger: an upstream gradient other than 1, as with a weighted or scaled loss.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def forward_kernel(X, T, Loss, sx, st, V, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    acc = tl.zeros([BLOCK], tl.float32)
    for start in range(0, V, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * sx + cols, mask=cols < V, other=0.0).to(tl.float32)
        t = tl.load(T + row * st + cols, mask=cols < V, other=0.0).to(tl.float32)
        acc += t * (tl.log(tl.where(t > 0, t, 1.0)) - x)
    tl.store(Loss + row, tl.sum(acc))


@triton.jit
def backward_kernel(T, Upstream, DX, st, M, V, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    dx = -tl.load(T + row * st + cols, mask=cols < V, other=0.0).to(tl.float32) / M
    if not BUG:
        dx *= tl.load(Upstream).to(tl.float32)
    tl.store(DX + row * V + cols, dx.to(DX.dtype.element_ty), mask=cols < V)


class KLDiv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, log_probs, target, bug):
        M, V = log_probs.shape
        ctx.save_for_backward(target)
        ctx.bug, ctx.block = bug, min(1024, triton.next_power_of_2(V))
        losses = torch.empty(M, dtype=torch.float32, device=target.device)
        forward_kernel[(M,)](
            log_probs, target, losses, log_probs.stride(0), target.stride(0), V, BLOCK=ctx.block
        )
        return losses.sum() / M

    @staticmethod
    def backward(ctx, upstream):
        (target,) = ctx.saved_tensors
        M, V = target.shape
        dx = torch.empty((M, V), dtype=target.dtype, device=target.device)
        backward_kernel[(M, triton.cdiv(V, ctx.block))](
            target, upstream, dx, target.stride(0), M, V, BLOCK=ctx.block, BUG=ctx.bug
        )
        return dx, None, None


def launch(log_probs, target, bug):
    assert log_probs.shape == target.shape and log_probs.dtype == target.dtype
    return KLDiv.apply(log_probs.contiguous(), target.contiguous(), bug)


def reference(log_probs, target):
    return F.kl_div(log_probs.float(), target.float(), reduction="batchmean")


SPEC = {
    "reference": reference,
    "inputs": {
        "log_probs": fk.tensor("M V", range=(-30, 30), transform=lambda x: x.log_softmax(-1)),
        "target": fk.tensor("M V", range=(-30, 30), transform=lambda x: x.softmax(-1)),
    },
    "dims": {"M": (1, 32), "V": (1, 4096)},
    "grad": ["log_probs"],
}


@fk.target(**SPEC)
def kl_div_loss(log_probs, target):
    return launch(log_probs, target, bug=False)


@fk.target(**SPEC)
def kl_div_loss_bug(log_probs, target):
    return launch(log_probs, target, bug=True)
