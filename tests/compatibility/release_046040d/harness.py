"""Six small targets that between them use every kind of input. Five have a bug."""

import torch

import fuzzkern as fk

MATRIX = {"inputs": {"x": fk.tensor("M N")}, "dims": {"M": (1, 16), "N": (1, 256)}}


@fk.target(reference=lambda x: x.sum(-1), **MATRIX)
def drops_tail(x):
    return x[:, :128].float().sum(-1).to(x.dtype)


@fk.target(reference=lambda x: x.relu(), **MATRIX)
def swallows_nan(x):
    return torch.where(x > 0, x, 0)


@fk.target(reference=lambda x: x * 2, **MATRIX)
def raises_when_wide(x):
    if x.shape[1] > 100:
        raise ValueError("too wide")
    return x * 2


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x * factor

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2, None


@fk.target(
    reference=lambda x, factor: x * factor,
    inputs={"x": fk.tensor("N", range=(-8, 8)), "factor": fk.choice(2.0, 0.5)},
    dims={"N": [4, 32, 100]},
    grad=["x"],
    upstream=fk.gradient(range=(-4, 4)),
)
def fixed_gradient(x, factor):
    return Scale.apply(x, factor)


@fk.target(
    reference=lambda table, rows, shift: table[rows] + shift,
    inputs={
        "table": fk.tensor("V D", finite=True),
        "rows": fk.indices("T", below="V"),
        "shift": fk.number(0, 3),
    },
    dims={"V": (1, 64), "D": (1, 16), "T": (1, 32)},
    dtypes=["float32"],
)
def wraps_rows(table, rows, shift):
    return table[rows % 32] + shift


def segment_starts(x, bounds):
    return torch.cat([x, x.new_zeros(1)])[bounds.long()]


@fk.target(
    reference=segment_starts,
    inputs={"x": fk.tensor("T"), "bounds": fk.offsets("T")},
    dims={"T": (0, 128)},
)
def sound_segments(x, bounds):
    return segment_starts(x, bounds)
