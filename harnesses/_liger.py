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
    lse_square_scale: float = 0.0,
) -> Tensor:
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    # Liger-Kernel defines the mean over no tokens as 0, where torch has NaN.
    if reduction == "mean" and (labels == IGNORE).all():
        reduction = "sum"
    loss = F.cross_entropy(
        logits,
        labels,
        class_weight,
        ignore_index=IGNORE,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    if not lse_square_scale:
        return loss
    # PaLM's z-loss, which Liger-Kernel does not weight by class.
    counted = labels != IGNORE
    z_loss = lse_square_scale * torch.where(counted[:, None], logits, 0).logsumexp(-1).square()
    z_loss = torch.where(counted, z_loss, 0)
    if reduction == "none":
        return loss + z_loss
    return loss + z_loss.sum() / (counted.sum() if reduction == "mean" else 1)
