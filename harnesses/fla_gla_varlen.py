"""flash-linear-attention's chunked gated linear attention on packed sequences, against the
library's own recurrence."""

from functools import partial
from typing import Any

import _cumulative
from _fla import operator
from _glr import WAIVE, log_decay
from torch import Tensor

import fuzzkern as fk
from fuzzkern.glr.packing import each_sequence

chunk_gla = operator("gla", "chunk_gla")
naive_recurrent_gla = operator("gla.naive", "naive_recurrent_gla")


def reference(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, initial_state: Tensor, cu_seqlens: Tensor
) -> tuple[Tensor, Tensor]:
    """The library's recurrence takes one sequence at a time."""
    lengths = cu_seqlens.diff().tolist()
    return each_sequence(naive_recurrent_gla, (q, k, v, g), initial_state, lengths)


@fk.target(
    reference=reference,
    witness=partial(_cumulative.chunked, b=None, w=None),
    inputs={
        **dict.fromkeys("qkv", fk.tensor("1 T H D", range=(-1e4, 1e4), align=16)),
        "g": fk.tensor("1 T H D", range=(-1e4, 0), transform=log_decay, align=16),
        "initial_state": fk.tensor("N H D D", "float32", range=(-1e4, 1e4), align=16),
        "cu_seqlens": fk.offsets("T", segments="N"),
    },
    dims={"T": (33, 300), "N": (1, 6), "H": [2], "D": [40]},
    grad=["q", "k", "v", "g", "initial_state"],
    dtypes=["bfloat16"],
    precision="bfloat16",
    waive=WAIVE,
)
def fla_gla_varlen(**inputs: Any) -> tuple[Tensor, Tensor]:
    """flash-linear-attention's chunk_gla with cu_seqlens."""
    return chunk_gla(**inputs)
