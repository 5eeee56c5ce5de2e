"""Gemma-style soft capping of logits: cap * tanh(logits / cap).

Bug: tanh is computed as (exp(2z) - 1) / (exp(2z) + 1), which is Inf / Inf once exp overflows.
Trigger: a logit above about 44 times the cap, or +Inf, gives NaN in place of the cap.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def tanh(z, BUG: tl.constexpr):
    if BUG:
        e = tl.exp(2.0 * z)
        large = (e - 1.0) / (e + 1.0)
    else:
        e = tl.exp(-2.0 * tl.abs(z))
        large = tl.where(z < 0, e - 1.0, 1.0 - e) / (1.0 + e)
    # The quotient cancels near zero, where the series is accurate.
    s = z * z
    small = z + z * s * (-1.0 / 3 + s * (2.0 / 15 + s * (-17.0 / 315 + s * (62.0 / 2835))))
    return tl.where(tl.abs(z) < 0.3, small, large)


@triton.jit
def softcap_kernel(X, Y, V, stride_xm, cap, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + row * stride_xm + cols, mask=cols < V, other=0.0).to(tl.float32)
    tl.store(Y + row * V + cols, cap * tanh(x / cap, BUG), mask=cols < V)


def launch(logits, cap, bug):
    M, V = logits.shape
    assert cap > 0
    assert V == 1 or logits.stride(1) == 1
    out = logits.new_empty(M, V)
    softcap_kernel[(M, triton.cdiv(V, 1024))](
        logits, out, V, logits.stride(0), cap, BLOCK=1024, BUG=bug
    )
    return out


def reference(logits, cap):
    return cap * torch.tanh(logits / cap)


SPEC = {
    "reference": reference,
    "inputs": {"logits": fk.tensor("M V", contiguous="V"), "cap": fk.choice(30.0, 50.0)},
    "dims": {"M": (1, 16), "V": (1, 4096)},
}


@fk.target(**SPEC)
def logit_softcap(logits, cap):
    return launch(logits, cap, bug=False)


@fk.target(**SPEC)
def logit_softcap_bug(logits, cap):
    return launch(logits, cap, bug=True)
