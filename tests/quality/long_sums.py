"""Small errors in a sum of 4,096 terms, each inside the budget of a dense float32 row."""

import torch

import fuzzkern as fk


def long_sum(*dtypes):
    # Finite and moderate, so that no NaN or overflow gives the error away.
    inputs = {"x": fk.tensor("M 4096", range=(-8, 8))}
    return fk.target(
        reference=lambda x: x.sum(-1), inputs=inputs, dims={"M": (1, 8)}, dtypes=dtypes
    )


@long_sum("float32")
def dropped_element(x):
    return x[:, :2749].sum(-1) + x[:, 2750:].sum(-1)


@long_sum("float32")
def tf32_operands(x):
    return (x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32).sum(-1)


@long_sum("float32")
def relative_error(x):
    return x.sum(-1) * (1 + 1e-4)


@long_sum("float16", "bfloat16")
def half_accumulator(x):
    total = x.new_zeros(len(x))
    for block in x.split(256, -1):
        total = total + block.float().sum(-1).to(x.dtype)
    return total
