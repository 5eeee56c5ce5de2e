"""One in-place step of the Lion optimiser, with decoupled weight decay and float32 momentum.

Bug: the sign of zero is taken as -1, so parameters that should stay put drift by lr each step.
Trigger: an element whose gradient and momentum are both zero, as for an unused embedding row.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def lion_kernel(
    P, Grad, ExpAvg, lr, beta1, beta2, weight_decay, n, BLOCK: tl.constexpr, BUG: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < n
    p = tl.load(P + at, mask=mask, other=0.0).to(tl.float32)
    grad = tl.load(Grad + at, mask=mask, other=0.0).to(tl.float32)
    exp_avg = tl.load(ExpAvg + at, mask=mask, other=0.0)
    update = beta1 * exp_avg + (1.0 - beta1) * grad
    sign = tl.where(update > 0, 1.0, -1.0)
    if not BUG:
        sign = tl.where(update == 0, 0.0, sign)
    tl.store(P + at, p * (1.0 - lr * weight_decay) - lr * sign, mask=mask)
    tl.store(ExpAvg + at, beta2 * exp_avg + (1.0 - beta2) * grad, mask=mask)


def launch(p, grad, exp_avg, lr, beta1, beta2, weight_decay, bug):
    assert p.shape == grad.shape == exp_avg.shape
    assert p.is_contiguous() and exp_avg.is_contiguous()
    assert exp_avg.dtype == torch.float32
    n = p.numel()
    lion_kernel[(triton.cdiv(n, 1024),)](
        p, grad.contiguous(), exp_avg, lr, beta1, beta2, weight_decay, n, BLOCK=1024, BUG=bug
    )


def reference(p, grad, exp_avg, lr, beta1, beta2, weight_decay):
    grad = grad.float()
    update = (beta1 * exp_avg + (1 - beta1) * grad).sign()
    p.copy_(p.float() * (1 - lr * weight_decay) - lr * update)
    exp_avg.mul_(beta2).add_(grad, alpha=1 - beta2)


CONTRACT = {
    "reference": reference,
    "inputs": {
        "p": fk.tensor("N", range=(-100, 100), contiguous=True),
        "grad": fk.tensor("N", range=(-100, 100)),
        "exp_avg": fk.tensor("N", "float32", range=(-100, 100), contiguous=True),
        "lr": fk.number(1e-5, 1e-2),
        "beta1": fk.choice(0.9, 0.95),
        "beta2": fk.choice(0.99, 0.98),
        "weight_decay": fk.choice(0.01, 0.0, 0.1),
    },
    "dims": {"N": (1, 8192)},
    "inplace": ["p", "exp_avg"],
}


@fk.target(**CONTRACT)
def lion_step(p, grad, exp_avg, lr, beta1, beta2, weight_decay):
    return launch(p, grad, exp_avg, lr, beta1, beta2, weight_decay, bug=False)


@fk.target(**CONTRACT)
def lion_step_bug(p, grad, exp_avg, lr, beta1, beta2, weight_decay):
    return launch(p, grad, exp_avg, lr, beta1, beta2, weight_decay, bug=True)
