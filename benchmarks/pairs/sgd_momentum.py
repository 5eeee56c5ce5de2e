"""Fused in-place SGD with momentum, weight decay and Nesterov's look-ahead.

Bug: the Nesterov update uses the gradient from before weight decay was added.
Trigger: nesterov=True together with a weight decay above 0.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def sgd_kernel(
    p_ptr,
    g_ptr,
    buf_ptr,
    n,
    lr,
    momentum,
    weight_decay,
    NESTEROV: tl.constexpr,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < n
    p = tl.load(p_ptr + offs, mask=mask, other=0.0).to(tl.float32)
    g = tl.load(g_ptr + offs, mask=mask, other=0.0).to(tl.float32)
    decayed = g + weight_decay * p
    buf = momentum * tl.load(buf_ptr + offs, mask=mask, other=0.0) + decayed
    update = buf
    if NESTEROV:
        update = (g if BUG else decayed) + momentum * buf
    tl.store(buf_ptr + offs, buf, mask=mask)
    tl.store(p_ptr + offs, p - lr * update, mask=mask)


def launch(param, grad, buf, lr, momentum, weight_decay, nesterov, bug):
    assert param.is_contiguous() and buf.is_contiguous()
    assert param.shape == grad.shape == buf.shape and buf.dtype == torch.float32
    n = param.numel()
    sgd_kernel[(triton.cdiv(n, 1024),)](
        param,
        grad.contiguous(),
        buf,
        n,
        lr,
        momentum,
        weight_decay,
        NESTEROV=nesterov,
        BLOCK=1024,
        BUG=bug,
    )


def reference(param, grad, buf, lr, momentum, weight_decay, nesterov):
    g = grad.float() + weight_decay * param.float()
    buf.mul_(momentum).add_(g)
    update = g + momentum * buf if nesterov else buf
    param.copy_(param.float() - lr * update)


SPEC = {
    "reference": reference,
    "inputs": {
        "param": fk.tensor("N", range=(-100, 100), contiguous=True),
        "grad": fk.tensor("N", range=(-100, 100)),
        "buf": fk.tensor("N", "float32", range=(-1000, 1000), contiguous=True),
        "lr": fk.number(1e-4, 1e-1),
        "momentum": fk.choice(0.9, 0.99, 0.5),
        "weight_decay": fk.choice(0.0, 1e-4, 1e-2),
        "nesterov": fk.choice(False, True),
    },
    "dims": {"N": (1, 8192)},
    "inplace": ["param", "buf"],
}


@fk.target(**SPEC)
def sgd_momentum(param, grad, buf, lr, momentum, weight_decay, nesterov):
    launch(param, grad, buf, lr, momentum, weight_decay, nesterov, False)


@fk.target(**SPEC)
def sgd_momentum_bug(param, grad, buf, lr, momentum, weight_decay, nesterov):
    launch(param, grad, buf, lr, momentum, weight_decay, nesterov, True)
