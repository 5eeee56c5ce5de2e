"""Group normalisation of an (N, C, L) tensor, with a weight and a bias for each channel.

Bug: the variance is taken as E[x^2] - E[x]^2, which cancels in float32. Trigger: a group whose
mean is hundreds of times its standard deviation, such as a nearly flat patch of an image.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def kernel(X, W, Bias, Y, G, CPG, L, eps, BLOCK: tl.constexpr, BUG: tl.constexpr):
    pid = tl.program_id(0)
    size = CPG * L
    X += pid.to(tl.int64) * size
    Y += pid.to(tl.int64) * size
    acc = tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK)
        acc += tl.load(X + at, mask=at < size, other=0.0).to(tl.float32)
    mean = tl.sum(acc) / size
    acc = tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(X + at, mask=at < size, other=0.0).to(tl.float32)
        if not BUG:
            x = tl.where(at < size, x - mean, 0.0)
        acc += x * x
    var = tl.sum(acc) / size
    if BUG:
        var = tl.maximum(var - mean * mean, 0.0)
    rstd = tl.rsqrt(var + eps)
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK)
        mask = at < size
        channel = (pid % G) * CPG + at // L
        x = tl.load(X + at, mask=mask, other=0.0).to(tl.float32)
        w = tl.load(W + channel, mask=mask, other=0.0).to(tl.float32)
        b = tl.load(Bias + channel, mask=mask, other=0.0).to(tl.float32)
        tl.store(Y + at, ((x - mean) * rstd * w + b).to(Y.dtype.element_ty), mask=mask)


def launch(x, weight, bias, groups, eps, bug):
    N, C, L = x.shape
    assert C % groups == 0 and weight.shape == bias.shape == (C,)
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    y = torch.empty_like(x)
    block = min(1024, triton.next_power_of_2(C // groups * L))
    kernel[(N * groups,)](x, weight, bias, y, groups, C // groups, L, eps, BLOCK=block, BUG=bug)
    return y


def reference(x, weight, bias, groups, eps):
    return F.group_norm(x.float(), groups, weight.float(), bias.float(), eps).to(x.dtype)


SPEC = {
    "reference": reference,
    "inputs": {
        "x": fk.tensor("N G*P L", range=(-1000, 1000)),
        "weight": fk.tensor("G*P", range=(-10, 10)),
        "bias": fk.tensor("G*P", range=(-10, 10)),
        "groups": fk.derived(lambda G: G),
        "eps": fk.choice(1e-5, 1e-6),
    },
    "dims": {"N": (1, 4), "G": (1, 8), "P": (1, 8), "L": (2, 512)},
}


@fk.target(**SPEC)
def group_norm(x, weight, bias, groups, eps):
    return launch(x, weight, bias, groups, eps, bug=False)


@fk.target(**SPEC)
def group_norm_bug(x, weight, bias, groups, eps):
    return launch(x, weight, bias, groups, eps, bug=True)
