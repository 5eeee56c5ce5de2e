"""Launches that make promises, with the one that each breaks. `python promising.py` prints what
probes say of them, on a simulator. No false promise can fault a device, since probes make none."""

import contextlib
import json
import sys

import torch
import triton
import triton.language as tl

from fuzzkern.backends.triton import install, tracing
from fuzzkern.model.trace import Trace


@triton.jit
def checked(values, limit):
    tl.device_assert(values < limit, "too large", mask=values != 99)


@triton.jit(do_not_specialize=["least", "limit", "divided"])
def scalars(table, least, limit, divided):
    tl.assume(tl.program_id(0) + least != 1)
    for _ in range(2):
        checked(tl.load(table + tl.arange(0, 8)), limit)
    assert limit < 1000, "a Python assert"
    tl.store(table + 8, tl.multiple_of(divided, 48) * 2**30)  # To overflow is no promise.


@triton.jit
def offsets(table, HINT: tl.constexpr):
    at = tl.load(table + tl.arange(0, 8))
    if HINT == "tiles":
        at = tl.max_contiguous(tl.multiple_of(at, 4), 4)
    else:
        at = tl.max_constancy(at, [4])
    tl.store(table + 8, tl.sum(at))


@triton.jit
def product(table, out, MULTIPLY: tl.constexpr):
    at = tl.max_contiguous(tl.multiple_of(tl.load(table + tl.arange(0, 8)), 8), 8)
    if MULTIPLY:
        tile = tl.zeros([16, 16], tl.float32)
        tl.store(out, tl.sum(tl.dot(tile, tile)))
    tl.store(table + 8, tl.sum(at))


@triton.jit(do_not_specialize=["shift", "rows", "columns"])
def pointers(table, shift, rows, columns):
    at = table + shift + tl.arange(0, 2)[:, None] * rows + tl.arange(0, 4)[None, :] * columns
    at = tl.multiple_of(tl.max_contiguous(at, (1, 2)), (16, 16))
    tl.store(table + 31, tl.sum(tl.load(at)))


EIGHT = [*range(8)]
LAUNCHES = {
    "all true": (None, scalars, [1, 2, 99], 2, 3, 32),
    "assume": ("assume", scalars, [], 0, 3, 16),
    "device_assert": ("device_assert", scalars, [0, 0, 3], 2, 3, 16),
    "assert": ("device_assert", scalars, [], 2, 1000, 16),
    "scalar multiple": ("multiple_of", scalars, [], 2, 3, 24),
    "one tile": (None, offsets, [*range(-8, 0)], "tiles"),
    "two tiles": (None, offsets, [4, 5, 6, 7, 20, 21, 22, 23], "tiles"),
    "late start": ("multiple_of", offsets, [4, 5, 6, 7, 22, 23, 24, 25], "tiles"),
    "multiples with gaps": ("max_contiguous", offsets, [4 * i for i in EIGHT], "tiles"),
    "short groups": ("max_contiguous", offsets, [0, 1, 4, 5, 8, 9, 12, 13], "tiles"),
    "wrapped": ("multiple_of", offsets, [0, 1, 2, 3, 4, 5, 0, 1], "tiles"),
    "constant": (None, offsets, [3, 3, 3, 3, -5, -5, -5, -5], "constant"),
    "changing": ("max_constancy", offsets, [3, 3, 3, 3, 5, 5, 5, 4], "constant"),
    "last tile by remainder": (None, product, [(8 + i) % 11 for i in EIGHT], None, False),
    "last tile by where": (None, product, [8, 9, 10, 0, 0, 0, 0, 0], None, False),
    "last tile, late": ("multiple_of", product, [9, 10, 0, 0, 0, 0, 0, 0], None, False),
    "last tile with gaps": ("max_contiguous", product, [8, 16, 0, 0, 0, 0, 0, 0], None, False),
    "aligned rows": (None, pointers, [], 4, 8, 1),
    "shifted rows": ("multiple_of", pointers, [], 2, 8, 1),
    "odd rows": ("multiple_of", pointers, [], 0, 5, 1),
    "spaced columns": ("max_contiguous", pointers, [], 0, 16, 4),
}


def observe(name, device):
    _, kernel, values, *rest = LAUNCHES[name]
    table = torch.tensor(values + [0] * (32 - len(values)), dtype=torch.int32, device=device)
    with tracing(trace := Trace(probed=True)):
        kernel[(2 if kernel is scalars else 1,)](table, *rest)
    false = trace.false_promise
    seen = false and [false.builtin, false.site.source, [*false.program], false.may_fault]
    return {"false": seen, "feedback": [*trace.feedback.values()]}


if __name__ == "__main__":
    import simulator

    install()
    triton.runtime.driver.set_active(simulator.driver())
    with contextlib.redirect_stdout(sys.stderr):
        result = {name: observe(name, "cpu") for name in LAUNCHES}
    print(json.dumps(result))
