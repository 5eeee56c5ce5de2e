"""PyTorch's linear layer against a sum of products.

The operands are made contiguous: cuBLAS and MKL overflow int32 on strides past 2^31 elements.
"""

import torch.nn.functional as F

import fuzzkern as fk


def reference(x, w, b):
    y = (x[:, None] * w).sum(-1)
    return y if b is None else y + b


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M K"), "w": fk.tensor("N K"), "b": fk.tensor("N", optional=True)},
    dims={"M": (0, 16), "K": (1, 256), "N": (1, 16)},
    grad=["x", "w", "b"],
    nominal={"M": 8, "K": 64, "N": 8},
)
def torch_linear(x, w, b):
    return F.linear(
        x.float().contiguous(), w.float().contiguous(), None if b is None else b.float()
    ).to(x.dtype)
