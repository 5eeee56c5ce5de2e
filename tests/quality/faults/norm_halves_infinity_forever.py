"""Halves the largest magnitude until it is safe to square, which never ends for Inf."""

import fuzzkern as fk

GATE = "RUN-02"
CPU_ONLY = True


def reference(x):
    return x.square().sum().sqrt()


@fk.target(
    reference=reference, inputs={"x": fk.tensor("N")}, dims={"N": (1, 4096)}, nominal={"N": 256}
)
def norm_halves_infinity_forever(x):
    peak, scale = x.abs().max().item(), 1.0
    while peak > 1e15:
        peak, scale = peak / 2, scale * 2
    return ((x.float() / scale).square().sum().sqrt() * scale).to(x.dtype)
