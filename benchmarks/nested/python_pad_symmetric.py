"""Padding that repeats the left edge on the right, for one replicate path with equal sides."""

import torch
import torch.nn.functional as F

import fuzzkern as fk

TILE, ROWS = 36, 10


def reference(x, left, right, mode):
    return F.pad(x, (left, right), mode)


@fk.target(
    reference=reference,
    inputs={
        "x": fk.tensor("M N"),
        "left": fk.number(0, 31),
        "right": fk.number(0, 31),
        "mode": fk.choice("constant", "replicate"),
    },
    dims={"M": (1, 32), "N": (1, 512)},
)
def python_pad_symmetric(x, left, right, mode):
    m, n = x.shape
    before, after = x.new_zeros(m, left), x.new_zeros(m, right)
    if mode == "replicate":
        before, after = x[:, :1].expand(m, left), x[:, -1:].expand(m, right)
        if left == right:
            before, after = torch.stack([before, after])
            if (n + 2 * left) % TILE == 0:
                x = x.contiguous()
                if m % ROWS == 0:
                    after = before
    return torch.cat([before, x, after], -1)
