"""Exact scaling by powers of two, which keeps squares and sums inside float32's range."""

import torch


def exponent(x):
    """Per row, the `e` that brings the largest finite magnitude, times `2 ** -e`, into [0.5, 1)."""
    return x.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True).frexp().exponent


def scaled(x, e):
    """`x * 2 ** e`, in three steps because `2 ** e` itself need not fit float32."""
    third = e.div(3, rounding_mode="trunc")
    for part in (e - 2 * third, third, third):
        x = x * ((part + 127) << 23).view(torch.float32)
    return x


def from_median(x):
    """Each row less its median, which is within one standard deviation of its mean."""
    return x - x.sort(-1).values[..., x.shape[-1] // 2, None]
