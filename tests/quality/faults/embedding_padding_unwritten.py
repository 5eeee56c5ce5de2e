"""Skips padding tokens, whose rows of the output are never zeroed."""

import torch

import fuzzkern as fk

GATE = "MEM-02"
PADDING = -1


def reference(table, ids):
    return table[ids].masked_fill(ids[:, None] == PADDING, 0)


@fk.target(
    reference=reference,
    inputs={"table": fk.tensor("V D"), "ids": fk.indices("M", below="V", also=[PADDING])},
    dims={"V": (1, 256), "D": (1, 64), "M": (1, 64)},
    nominal={"V": 64, "D": 32, "M": 16},
)
def embedding_padding_unwritten(table, ids):
    out = torch.empty(len(ids), table.shape[1], dtype=table.dtype, device=table.device)
    real = ids != PADDING
    out[real] = table[ids[real]]
    return out
