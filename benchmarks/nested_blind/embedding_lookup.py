"""Gather rows of a table. Fault: a mask takes the last token for padding, and gives zeros.

Trigger: D % 24 == 0, V > 2 * D, T % 8 == 1 and ids[-1] == V - 1.
Example: V=50, D=24, T=9, ids all 49, table all 1.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

R = (-8, 8)


@triton.jit(do_not_specialize=["V", "D", "T"])
def kernel(table, ids, y, V, D, T, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK).to(tl.int64)
    live = i < T * D
    token = tl.load(ids + i // D, mask=live, other=0)
    h = tl.load(table + token * D + i % D, mask=live, other=0.0)
    if D % 24 == 0:
        if V > 2 * D:
            if T % 8 == 1:
                h = tl.where((i // D == T - 1) & (token == V - 1), 0.0, h)
    tl.store(y + i, h, mask=live)


@fk.target(
    reference=lambda table, ids: table[ids],
    inputs={"table": fk.tensor("V D", range=R), "ids": fk.indices("T", below="V")},
    dims={"V": (1, 200), "D": (1, 96), "T": (1, 32)},
    dtypes=["float32"],
)
def embedding_lookup(table, ids):
    table, ids = table.contiguous(), ids.contiguous()
    (V, D), T = table.shape, len(ids)
    y = torch.empty(T, D, dtype=table.dtype, device=table.device)
    kernel[(1,)](table, ids, y, V, D, T, BLOCK=4096)
    return y
