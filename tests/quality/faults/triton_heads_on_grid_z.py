"""Puts batch times heads on the grid's z axis, which ends at 65,535."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "RES-02"


def reference(x):
    return x.sum(-1)


@triton.jit
def head_sum(x_ptr, out_ptr, d, BLOCK: tl.constexpr):
    head = tl.program_id(2).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + head * d + cols, cols < d, 0.0).to(tl.float32)
    tl.store(out_ptr + head, tl.sum(x))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("B H D")},
    dims={"B": (1, 2048), "H": (1, 128), "D": (1, 16)},
    nominal={"B": 2, "H": 4, "D": 16},
)
def triton_heads_on_grid_z(x):
    batch, heads, d = x.shape
    out = x.new_empty(batch, heads)
    head_sum[(1, 1, batch * heads)](x.contiguous(), out, d, BLOCK=triton.next_power_of_2(d))
    return out
