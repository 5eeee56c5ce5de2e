"""Layer norm from a pass for the mean and a pass for the variance."""

from _layer_norm import LayerNorm, reference

import fuzzkern as fk


def moments(x):
    share = 1 / x.shape[-1]
    mean = (x * share).sum(-1, keepdim=True)
    centred = x - mean
    return mean, (centred * (centred * share)).sum(-1, keepdim=True)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "w": fk.tensor("N"), "b": fk.tensor("N")},
    dims={"M": (1, 16), "N": (1, 2048)},
    grad=["x", "w", "b"],
    nominal={"M": 8, "N": 256},
)
def layer_norm_two_pass(x, w, b):
    return LayerNorm.apply(x.float(), w.float(), b.float(), moments).to(x.dtype)
