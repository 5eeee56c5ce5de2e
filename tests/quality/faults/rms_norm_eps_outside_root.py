"""Adds epsilon after the square root, which matters only for small inputs."""

import fuzzkern as fk

GATE = "CMP-01"
EPS = 1e-6


def reference(x):
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 2048)},
    nominal={"M": 8, "N": 256},
)
def rms_norm_eps_outside_root(x):
    wide = x.float()
    return (wide / (wide.square().mean(-1, keepdim=True).sqrt() + EPS)).to(x.dtype)
