"""Gather that reads the neighbouring row, for one pair of indices on a path for narrow tables."""

import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 64


def reference(table, ids):
    return table[ids]


@triton.jit
def gather(table_ptr, ids_ptr, out_ptr, rows, width, BLOCK: tl.constexpr):
    token, cols = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(ids_ptr + token)
    if token > 0:
        previous = tl.load(ids_ptr + token - 1)
        if row == rows - 17:
            if previous * 2 + 5 == row:
                if width % 9 == 4:
                    row += 1
    x = tl.load(table_ptr + row * width + cols, cols < width)
    tl.store(out_ptr + token * width + cols, x, cols < width)


@fk.target(
    reference=reference,
    inputs={"table": fk.tensor("V D"), "ids": fk.indices("T", below="V")},
    dims={"V": (1, 1000), "D": (1, 64), "T": (1, 8)},
)
def kernel_gather_hot_rows(table, ids):
    out = table.new_empty(len(ids), table.shape[1])
    gather[(len(ids),)](table.contiguous(), ids.contiguous(), out, *table.shape, BLOCK)
    return out
