"""Works in place on `x.float()`, which is no copy for a float32 input."""

import fuzzkern as fk

GATE = "MEM-03"


def reference(x):
    return x.softmax(-1)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 2048)},
    nominal={"M": 8, "N": 256},
)
def softmax_shifts_its_input(x):
    wide = x.contiguous().float()
    wide -= wide.amax(-1, keepdim=True)
    weights = wide.exp()
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
