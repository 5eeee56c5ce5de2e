"""Residual add that drops the residual in a short last tile of one float16 schedule."""

import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 512


def reference(x, residual):
    return x + residual


@triton.jit
def add(x_ptr, residual_ptr, out_ptr, m, n, BLOCK: tl.constexpr):
    rows, cols = tl.arange(0, 32)[:, None], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, mask = rows * n + cols, (rows < m) & (cols < n)
    covered = (tl.program_id(0) + 1) * BLOCK
    if x_ptr.dtype.element_ty == tl.float16:
        remaining = n - tl.program_id(0) * BLOCK
        if remaining < 96:
            mask = (rows < m) & (tl.arange(0, BLOCK)[None, :] < remaining)
            if remaining % 24 == 10:
                vectors = remaining // 4
                if m % 14 == 0:
                    covered = n - remaining + vectors * 4
    x = tl.load(x_ptr + at, mask, 0.0)
    tl.store(out_ptr + at, x + tl.load(residual_ptr + at, mask & (cols < covered), 0.0), mask)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "residual": fk.tensor("M N")},
    dims={"M": (1, 32), "N": (1, 2048)},
)
def kernel_residual_short_tail(x, residual):
    out, grid = x.new_empty(x.shape), (triton.cdiv(x.shape[1], BLOCK),)
    add[grid](x.contiguous(), residual.contiguous(), out, *x.shape, BLOCK)
    return out
