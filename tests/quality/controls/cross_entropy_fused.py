"""Per-row cross entropy with an ignore index, from online softmax statistics."""

import torch
import torch.nn.functional as F
from _online_softmax import softmax_statistics

import fuzzkern as fk

IGNORE = -100


def reference(logits, labels):
    return F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none")


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        peak, total = softmax_statistics(logits, 256)
        ctx.save_for_backward(logits, labels, peak, total)
        picked = logits.gather(1, labels.clamp(min=0)[:, None])
        return (peak - picked + total.log()).squeeze(1).masked_fill(labels == IGNORE, 0)

    @staticmethod
    def backward(ctx, grad):
        logits, labels, peak, total = ctx.saved_tensors
        grad = grad.masked_fill(labels == IGNORE, 0)[:, None]
        is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
        return (logits - peak).exp() / total * grad - torch.where(is_label, grad, 0), None


@fk.target(
    reference=reference,
    inputs={"logits": fk.tensor("M V"), "labels": fk.indices("M", below="V", also=[IGNORE])},
    dims={"M": (1, 16), "V": (1, 2048)},
    grad=["logits"],
    nominal={"M": 8, "V": 512},
)
def cross_entropy_fused(logits, labels):
    return CrossEntropy.apply(logits.float(), labels).to(logits.dtype)
