"""Bias add that ignores the bias's stride on one bfloat16 path for a half-full last tile."""

import torch

import fuzzkern as fk

ROWS, COLS = 12, 40


def reference(x, bias):
    return x + bias


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "bias": fk.tensor("N")},
    dims={"M": (1, 64), "N": (1, 1024)},
)
def python_bias_half_tile(x, bias):
    m, n = x.shape
    if x.dtype == torch.bfloat16:
        x = x.contiguous()
        if n % COLS == COLS // 2:
            out = x + bias
            if m % ROWS == ROWS // 2:
                corner = out[-ROWS // 2 :, -COLS // 2 :]
                if bias.stride(0) > 1:
                    tail = bias.as_strided((n,), (1,))[-COLS // 2 :]
                    corner.copy_(x[-ROWS // 2 :, -COLS // 2 :] + tail)
            return out
    return x + bias
