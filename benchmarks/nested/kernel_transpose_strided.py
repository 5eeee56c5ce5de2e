"""Transpose that interleaves the thirds of a three-to-one matrix whose rows are padded."""

import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 8192


def reference(x):
    return x.mT.clone()


@triton.jit
def transpose(x_ptr, out_ptr, m, n, row_stride, col_stride, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, col, mask = at % m, at // m, at < m * n
    source = row * row_stride + col * col_stride
    if n % 10 == 0:
        source = row * row_stride + (col // 10 * 10 + col % 10) * col_stride
        if m == 3 * n:
            third, within = row // n, row % n
            source = (third * n + within) * row_stride + col * col_stride
            if row_stride > n * col_stride:
                source = (within * 3 + third) * row_stride + col * col_stride
    tl.store(out_ptr + at, tl.load(x_ptr + source, mask), mask)


@fk.target(reference=reference, inputs={"x": fk.tensor("M N")}, dims={"M": (1, 256), "N": (1, 128)})
def kernel_transpose_strided(x):
    out = x.new_empty(x.shape[::-1])
    transpose[(triton.cdiv(x.numel(), BLOCK),)](x, out, *x.shape, *x.stride(), BLOCK)
    return out
