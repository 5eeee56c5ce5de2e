"""Sizes and references that the Liger-Kernel harnesses share."""

import torch
import torch.nn.functional as F
from torch import Tensor

TOKENS = (1, 2**20)
"""Batch times sequence length, up to a long-context step."""
WIDTH = (1, 2**16)
"""The row-wise kernels refuse a wider row."""
VOCABULARY = (1, 2**18)
IGNORE = -100


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    class_weight: Tensor | None,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
) -> Tensor:
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    # Liger-Kernel defines the mean over no tokens as 0, where torch has NaN.
    if reduction == "mean" and (labels == IGNORE).all():
        reduction = "sum"
    return F.cross_entropy(
        logits,
        labels,
        class_weight,
        ignore_index=IGNORE,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
