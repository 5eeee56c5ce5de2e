"""One AdamW step in place, with the bias corrections folded into the step size and epsilon."""

import math

import torch
import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 1024
BETA1, BETA2, EPS, DECAY = 0.9, 0.999, 1e-8, 0.01


def reference(p, g, m, v, lr, step):
    m.copy_(BETA1 * m + (1 - BETA1) * g)
    v.copy_(BETA2 * v + (1 - BETA2) * g * g)
    m_hat, v_hat = m / (1 - BETA1**step), v / (1 - BETA2**step)
    p.copy_(p * (1 - lr * DECAY) - lr * m_hat / (v_hat.sqrt() + EPS))
    return p, m, v


@triton.jit
def adamw(
    p_ptr,
    g_ptr,
    m_ptr,
    v_ptr,
    p_stride,
    g_stride,
    m_stride,
    v_stride,
    n,
    kept,
    step_size,
    eps,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    p = tl.load(p_ptr + at * p_stride, at < n, 0.0).to(tl.float32)
    g = tl.load(g_ptr + at * g_stride, at < n, 0.0).to(tl.float32)
    m = BETA1 * tl.load(m_ptr + at * m_stride, at < n, 0.0).to(tl.float32) + (1 - BETA1) * g
    old = BETA2 * tl.load(v_ptr + at * v_stride, at < n, 0.0).to(tl.float32)
    v = old + (1 - BETA2) * g * g
    # The root of v fits float32 even where v does not.
    tiny = 2.0**-64
    shrunk = old * tiny * tiny + (1 - BETA2) * (g * tiny) * (g * tiny)
    root = tl.where(v < float("inf"), tl.sqrt_rn(v), tl.sqrt_rn(shrunk) * 2.0**64)
    # Dividing first overflows for a large m, and multiplying first underflows for a small one.
    divisor = root + eps
    late = tl.div_rn(m, divisor) * step_size
    update = tl.where(tl.abs(m) < 1, late, tl.div_rn(m * step_size, divisor))
    tl.store(p_ptr + at * p_stride, p * kept - update, at < n)
    tl.store(m_ptr + at * m_stride, m, at < n)
    tl.store(v_ptr + at * v_stride, v, at < n)


@fk.target(
    reference=reference,
    inputs={
        "p": fk.tensor("N"),
        "g": fk.tensor("N"),
        "m": fk.tensor("N"),
        "v": fk.tensor("N", transform=torch.abs),
        "lr": fk.choice(1e-3, 0.1),
        "step": fk.number(1, 10_000),
    },
    dims={"N": (1, 8192)},
    inplace=["p", "m", "v"],
    nominal={"N": 1024},
)
def triton_adamw(p, g, m, v, lr, step):
    tensors, n, correction = (p, g, m, v), p.numel(), math.sqrt(1 - BETA2**step)
    strides = [x.stride(0) for x in tensors]
    scalars = (1 - lr * DECAY, lr * correction / (1 - BETA1**step), EPS * correction)
    adamw[(triton.cdiv(n, BLOCK),)](*tensors, *strides, n, *scalars, BETA1, BETA2, BLOCK)
    return p, m, v
