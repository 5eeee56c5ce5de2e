"""A causal depthwise convolution as a sum of shifted copies."""

import torch.nn.functional as F

import fuzzkern as fk


def reference(x, w):
    return F.conv1d(F.pad(x, (w.shape[-1] - 1, 0)), w[:, None], groups=len(w))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("B C T"), "w": fk.tensor("C W")},
    dims={"B": (1, 4), "C": (1, 8), "T": (1, 256), "W": (1, 7)},
    grad=["x", "w"],
    nominal={"B": 2, "C": 4, "T": 64, "W": 4},
)
def conv1d_shifted_adds(x, w):
    length, width = x.shape[-1], w.shape[-1]
    padded, taps = F.pad(x.float(), (width - 1, 0)), w.float()
    shifted = (padded[..., i : i + length] * taps[:, i, None] for i in reversed(range(width)))
    return sum(shifted).to(x.dtype)
