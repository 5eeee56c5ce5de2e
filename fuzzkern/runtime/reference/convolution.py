"""Float64 convolutions of a whole batch at once. Without cuDNN, torch on a GPU launches kernels
for each sample and group, which takes a second for a batch of thousands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

_CONVOLUTION = torch.ops.aten.convolution.default
_FEW_PARTS = 8
"""Samples times groups. Torch's own loop over so few launches no more kernels."""
_MOST_UNFOLDED = 2**24
"""Elements that are unfolded at a time."""


def quickest(func: Any, args: Sequence[Any]) -> Any:
    """The operator, or a function that gives its result for these arguments with fewer launches."""
    return batched if func is _CONVOLUTION and args[0].is_cuda and gains(*args) else func


def gains(x: torch.Tensor, weight: torch.Tensor, bias: Any, *options: Any) -> bool:
    """Whether `batched` takes these arguments, and torch would loop long over them."""
    stride, padding, dilation, transposed, _, groups = options
    tensors = [x, weight] if bias is None else [x, weight, bias]
    if transposed or any(t.dtype is not torch.float64 or t.device != x.device for t in tensors):
        return False
    if not (x.dim() == weight.dim() > 2 and x.numel() and weight.numel()):
        return False
    is_depthwise = x.shape[1] == groups > 1  # Torch has one kernel for that.
    if is_depthwise or len(x) * groups <= _FEW_PARTS:
        return False
    if x.shape[1] != groups * weight.shape[1] or len(weight) % groups:
        return False
    axes = x.dim() - 2
    if any(len(each) not in (1, axes) for each in options[:3]):
        return False
    if min(*stride, *dilation) < 1 or min(padding) < 0:
        return False
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    each = zip(x.shape[2:], weight.shape[2:], padding * axes, dilation * axes, strict=False)
    if any(size + 2 * pad <= apart * (taps - 1) for size, taps, pad, apart in each):
        return False
    unfolded = x[0].numel() * weight.shape[2:].numel() // math.prod((stride * axes)[:axes])
    return 2 * unfolded <= _MOST_UNFOLDED


def batched(x: torch.Tensor, weight: torch.Tensor, bias: Any, *options: Any) -> torch.Tensor:
    """`aten.convolution` as a product with the unfolded batch, as torch does it for one sample."""
    axes, groups = x.dim() - 2, options[-1]
    stride, padding, dilation = ((each * axes)[:axes] for each in options[:3])
    if any(padding):
        x = torch.constant_pad_nd(x, [pad for pad in reversed(padding) for _ in range(2)])
    taps = weight.shape[2:]
    each = zip(x.shape[2:], taps, stride, dilation, strict=True)
    places = [(size - apart * (n - 1) - 1) // step + 1 for size, n, step, apart in each]
    steps = [[a * b for a, b in zip(x.stride()[2:], by, strict=True)] for by in (dilation, stride)]
    windows = x.as_strided(
        (x.shape[1], *taps, len(x), *places), (x.stride(1), *steps[0], x.stride(0), *steps[1])
    )
    filters = weight.reshape(groups, len(weight) // groups, -1)
    result = x.new_empty(len(x), len(weight), *places)
    count = max(_MOST_UNFOLDED * len(x) // windows.numel(), 1)
    for part, out in zip(windows.split(count, 1 + axes), result.split(count), strict=True):
        product = torch.bmm(filters, part.reshape(groups, filters.shape[2], -1))
        out.copy_(product.view(len(weight), -1, *places).transpose(0, 1))
    return result if bias is None else result.add_(bias.view(-1, *[1] * axes))
