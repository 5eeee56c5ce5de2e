"""Loops while the position differs from the length, and can step over it."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "RUN-02"
CPU_ONLY = True


def reference(x):
    return x.sum()


@triton.jit
def total(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    lanes = tl.zeros([BLOCK], tl.float32)
    start = tl.zeros([], tl.int64)
    while start != n:
        at = start + tl.arange(0, BLOCK)
        lanes += tl.load(x_ptr + at, at < n, 0.0).to(tl.float32)
        start += BLOCK
    tl.store(out_ptr, tl.sum(lanes))


@fk.target(
    reference=reference, inputs={"x": fk.tensor("N")}, dims={"N": (1, 2048)}, nominal={"N": 256}
)
def triton_loop_steps_over_end(x):
    if x.device.type != "cpu":
        raise RuntimeError("refusing to launch a kernel that may never end on a GPU")
    out = x.new_empty(())
    total[(1,)](x.contiguous(), out, len(x), BLOCK=64)
    return out
