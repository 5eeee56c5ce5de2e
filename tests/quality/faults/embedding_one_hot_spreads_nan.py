"""Looks rows up by a one-hot product, in which zero times NaN reaches every output."""

import torch.nn.functional as F

import fuzzkern as fk

GATE = "EXC-01"


def reference(table, ids):
    return table[ids]


@fk.target(
    reference=reference,
    inputs={"table": fk.tensor("V D"), "ids": fk.indices("M", below="V")},
    dims={"V": (1, 256), "D": (1, 64), "M": (1, 64)},
    nominal={"V": 64, "D": 32, "M": 16},
)
def embedding_one_hot_spreads_nan(table, ids):
    return (F.one_hot(ids, len(table)).float() @ table.float().contiguous()).to(table.dtype)
