"""Scaling that is skipped for one count of elements, between two powers of two, in one mode."""

import math

import torch

import fuzzkern as fk


def reference(x, alpha, mode, bias):
    return x * 2 if bias is None else x * 2 + bias


@fk.target(
    reference=reference,
    inputs={
        "x": fk.tensor("B H D"),
        "alpha": fk.number(0.0, 10.0),
        "mode": fk.choice("exact", "fast", "fused", "tiled"),
        "bias": fk.tensor("D", optional=True),
    },
    dims={"B": (1, 32), "H": (1, 48), "D": (1, 256)},
)
def python_product_and_power(x, alpha, mode, bias):
    factor, rows = 2, math.prod(x.shape[:-1])
    if rows == 391 and mode == "tiled":
        if not x.is_contiguous():
            padded = 1 << (x.size(-1) - 1).bit_length()
            if padded - x.size(-1) == 27 and 6.5 < alpha < 6.75:
                if bias is None and x.dtype != torch.float32:
                    factor = 1
    return x * factor if bias is None else x * factor + bias
