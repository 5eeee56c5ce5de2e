"""PyTorch's fused log-softmax against the formula."""

import fuzzkern as fk


def reference(x):
    shifted = x - x.detach().amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 4096)},
    grad=["x"],
    nominal={"M": 8, "N": 256},
)
def torch_log_softmax(x):
    return x.float().log_softmax(-1).to(x.dtype)
