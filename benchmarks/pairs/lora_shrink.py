"""LoRA's down projection, `scale * A[index] @ x` for each token, in float32.

A token with index -1 has no adapter, and gets zeros.

Bug: the kernel writes nothing for such a token, although the output is allocated uninitialised.
Trigger: a batch that holds a token with index -1.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def kernel(
    X, A, Index, Out, stride, K, R, scale, BR: tl.constexpr, BK: tl.constexpr, BUG: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    adapter = tl.load(Index + token).to(tl.int64)
    r = tl.arange(0, BR)
    if adapter < 0:
        if not BUG:
            tl.store(Out + token * R + r, tl.zeros([BR], tl.float32), mask=r < R)
        return
    acc = tl.zeros([BR], tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        x = tl.load(X + token * stride + k, mask=k < K, other=0.0).to(tl.float32)
        mask = (r[:, None] < R) & (k[None, :] < K)
        a = tl.load(A + (adapter * R + r[:, None]) * K + k[None, :], mask=mask, other=0.0)
        acc += tl.sum(a.to(tl.float32) * x[None, :], 1)
    tl.store(Out + token * R + r, acc * scale, mask=r < R)


def launch(x, lora_a, index, scale, bug):
    (T, K), R = x.shape, lora_a.shape[1]
    assert x.dtype == lora_a.dtype and x.dtype in (torch.float16, torch.bfloat16)
    assert lora_a.shape[2] == K and x.stride(1) == 1
    assert lora_a.is_contiguous() and index.is_contiguous()
    out = torch.empty((T, R), dtype=torch.float32, device=x.device)
    kernel[(T,)](
        x,
        lora_a,
        index,
        out,
        x.stride(0),
        K,
        R,
        scale,
        BR=triton.next_power_of_2(R),
        BK=256,
        BUG=bug,
    )
    return out


def reference(x, lora_a, index, scale):
    out = torch.zeros(len(x), lora_a.shape[1], dtype=torch.float32, device=x.device)
    for number, a in enumerate(lora_a):
        chosen = index == number
        out[chosen] = scale * (x[chosen].float() @ a.float().T)
    return out


SPEC = {
    "reference": reference,
    "inputs": {
        "x": fk.tensor("T K", finite=True, contiguous="K"),
        "lora_a": fk.tensor("L R K", finite=True, contiguous=True),
        "index": fk.indices("T", below="L", also=[-1], contiguous=True),
        "scale": fk.choice(1.0, 0.5, 2.0),
    },
    "dims": {"T": (1, 32), "K": (1, 1024), "L": (1, 4), "R": [4, 8, 16, 32]},
    "dtypes": ["float16", "bfloat16"],
}


@fk.target(**SPEC)
def lora_shrink(x, lora_a, index, scale):
    return launch(x, lora_a, index, scale, bug=False)


@fk.target(**SPEC)
def lora_shrink_bug(x, lora_a, index, scale):
    return launch(x, lora_a, index, scale, bug=True)
