"""Masked row copy that keeps one token too many, for a length that ends a page in a short batch."""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 512


def reference(x, lengths):
    return torch.where(torch.arange(x.shape[1], device=x.device) < lengths[:, None], x, 0)


@triton.jit
def keep(x_ptr, lengths_ptr, out_ptr, batch, width, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    length = tl.load(lengths_ptr + row)
    if length % 29 == 11:
        spare = width - length
        if spare == 3 * batch + 40:
            if tl.load(lengths_ptr) // 7 == 9:
                if row > 0:
                    length += 1
    x = tl.load(x_ptr + row * width + cols, cols < length, 0.0)
    tl.store(out_ptr + row * width + cols, x, cols < width)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("B S"), "lengths": fk.lengths("B", high="S")},
    dims={"B": (1, 8), "S": (1, 512)},
)
def kernel_lengths_last_page(x, lengths):
    out = x.new_empty(x.shape)
    keep[(len(x),)](x.contiguous(), lengths, out, *x.shape, BLOCK)
    return out
