"""Bugs that only large sizes show. Each target NAME_bug has a sound twin NAME."""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def _outer(a, b, out, N, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0) if BUG else tl.program_id(0).to(tl.int64)
    for start in range(0, N, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(out + row * N + at, tl.load(a + row) * tl.load(b + at, at < N), at < N)


def launch_outer(a, b, bug):
    """Bug: an int32 offset into an output that is far larger than the inputs."""
    out = a.new_empty(len(a), len(b))
    _outer[(len(a),)](a, b, out, len(b), 1024, bug)
    return out


OUTER = {
    "reference": lambda a, b: a[:, None] * b,
    "inputs": {
        "a": fk.tensor("M", contiguous=True, range=(-8, 8)),
        "b": fk.tensor("N", contiguous=True, range=(-8, 8)),
    },
    "dims": {"M": (1, 40_000), "N": (1, 65_536)},
    "dtypes": ["float16"],
}
outer = fk.target(name="outer", **OUTER)(lambda a, b: launch_outer(a, b, False))
outer_bug = fk.target(name="outer_bug", **OUTER)(lambda a, b: launch_outer(a, b, True))


@triton.jit
def _scale_backward(x, w, dy, dx, dw, M, N: tl.constexpr, rows, BUG: tl.constexpr):
    at, part = tl.arange(0, N), tl.program_id(0)
    weight, total = tl.load(w + at).to(tl.float32), tl.zeros((N,), tl.float32)
    for row in range(part * rows, tl.minimum(part * rows + rows, M)):
        start = tl.cast(row, tl.int64) * N
        upstream = tl.load(dy + start + at).to(tl.float32)
        total += upstream * tl.load(x + start + at).to(tl.float32)
        tl.store(dx + (row * N if BUG else start) + at, upstream * weight)
    tl.store(dw + part * N + at, total)


class Scale(torch.autograd.Function):
    """Bug: an int32 offset into a gradient."""

    @staticmethod
    def forward(ctx, x, w, bug):
        ctx.save_for_backward(x, w)
        ctx.bug = bug
        return x * w

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        (M, N), parts = x.shape, min(len(x), 512)
        dx, dw = torch.empty_like(x), x.new_empty(parts, N, dtype=torch.float32)
        rows = triton.cdiv(M, parts)
        _scale_backward[(parts,)](x, w, dy.contiguous(), dx, dw, M, N, rows, ctx.bug)
        return dx, dw.sum(0).to(w.dtype), None


SCALE = {
    "reference": lambda x, w: x * w,
    "inputs": {
        "x": fk.tensor("M N", contiguous=True, range=(-8, 8)),
        "w": fk.tensor("N", contiguous=True, range=(-2, 2)),
    },
    "upstream": fk.gradient(range=(-4, 4)),
    "dims": {"M": (1, 540_000), "N": [128, 4096]},
    "grad": ["x", "w"],
    "dtypes": ["bfloat16"],
}
scale = fk.target(name="scale", **SCALE)(lambda x, w: Scale.apply(x, w, False))
scale_bug = fk.target(name="scale_bug", **SCALE)(lambda x, w: Scale.apply(x, w, True))


def double(x, bug):
    """Bug: past 2^27 elements the last row is only copied."""
    y, rows = torch.empty_like(x), len(x) - (bug and x.numel() > 2**27)
    torch.mul(x[:rows], 2, out=y[:rows])
    y[rows:] = x[rows:]
    return y


DOUBLE = {
    "reference": lambda x: x * 2,
    "inputs": {"x": fk.tensor("M N")},
    "dims": {"M": (1, 2**17), "N": (1, 2048)},
    "dtypes": ["float16"],
}
last_row = fk.target(name="last_row", **DOUBLE)(lambda x: double(x, False))
last_row_bug = fk.target(name="last_row_bug", **DOUBLE)(lambda x: double(x, True))


def squares(q, bug):
    """Bug: wrong at one product of listed dims, which is not the largest."""
    _, H, T, D = q.shape
    wrong = bug and (H * D, T) == (96 * 256, 2048)
    return (torch.linalg.vector_norm(q, dim=-1, dtype=torch.float32) ** 2 * (1 + wrong)).to(q.dtype)


HEADS = {
    "reference": lambda q: q.pow(2).sum(-1),
    "inputs": {"q": fk.tensor("B H T D", range=(-4, 4))},
    "dims": {"B": (1, 2), "H": [1, 8, 96, 128], "T": [16, 2048, 4096], "D": [64, 256]},
    "dtypes": ["float16"],
}
heads = fk.target(name="heads", **HEADS)(lambda q: squares(q, False))
heads_bug = fk.target(name="heads_bug", **HEADS)(lambda q: squares(q, True))


def append_to(cache, new, slots, bug=False):
    """Bug: a slot's offset keeps only 28 bits, so the row lands on another."""
    width = cache.shape[1]
    cache[slots * width % 2**28 // width if bug else slots] = new


APPEND = {
    "reference": append_to,
    "inputs": {
        "cache": fk.tensor("P D", contiguous=True),
        "new": fk.tensor("B D"),
        "slots": fk.indices("B", below="P", unique=True),
    },
    "dims": {"B": (1, 32), "P": (32, 2**20), "D": [64, 512]},
    "inplace": ["cache"],
    "dtypes": ["float16"],
}
append = fk.target(name="append", **APPEND)(append_to)
append_bug = fk.target(name="append_bug", **APPEND)(
    lambda cache, new, slots: append_to(cache, new, slots, True)
)


def norm_by_parts(x, bug):
    """Bug: the second stage adds up at most 32 parts."""
    parts = x.split(2**22)[: 32 if bug else None]
    return torch.stack([part.double().square().sum() for part in parts]).sum().sqrt().to(x.dtype)


NORM = {
    "reference": lambda x: x.square().sum().sqrt(),
    "inputs": {"x": fk.tensor("N", range=(-8, 8))},
    "dims": {"N": (1, 2**28)},
    "dtypes": ["float32"],
}
norm = fk.target(name="norm", **NORM)(lambda x: norm_by_parts(x, False))
norm_bug = fk.target(name="norm_bug", **NORM)(lambda x: norm_by_parts(x, True))
