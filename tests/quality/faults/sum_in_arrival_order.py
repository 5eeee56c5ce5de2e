"""Adds partial sums in whatever order they finish, as atomics do."""

import random

import fuzzkern as fk

GATE = "ORD-02"
SCHEDULER = random.SystemRandom()


def reference(x):
    return x.sum(-1)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 2048)},
    nominal={"M": 8, "N": 256},
)
def sum_in_arrival_order(x):
    parts = [part.sum(-1) for part in x.float().chunk(8, -1)]
    SCHEDULER.shuffle(parts)
    return sum(parts).to(x.dtype)
