"""Five faults that played no part in the design of the learner of causes.

python -m benchmarks.causes benchmarks/unseen_causes.py
"""

import torch

import fuzzkern as fk


@fk.target(
    reference=lambda x, window: x[:, -window:].sum(1),
    inputs={"x": fk.tensor("B T"), "window": fk.number(1, 64)},
    dims={"B": (1, 8), "T": (1, 128)},
)
def window_sum_bug(x, window):
    """The window's start goes negative, and wraps, in a sequence shorter than the window."""
    positions = torch.arange(x.shape[1] - window, x.shape[1], device=x.device) % x.shape[1]
    return x.float()[:, positions].sum(1).to(x.dtype)


@fk.target(
    reference=lambda lens: (lens + 15) // 16,
    inputs={"lens": fk.lengths("B", high="S")},
    dims={"B": (1, 16), "S": (1, 512)},
)
def page_count_bug(lens):
    """Counts one page too many for a sequence that ends with a full page, or is empty."""
    return lens // 16 + 1


@fk.target(
    reference=lambda ids, x: x.new_zeros(32).index_add(0, ids, x),
    inputs={"ids": fk.indices("N", below=32), "x": fk.tensor("N")},
    dims={"N": (1, 24)},
    dtypes=["float32"],
)
def scatter_add_bug(ids, x):
    """Keeps only the last value for an index that repeats."""
    out = x.new_zeros(32)
    for position, index in enumerate(ids.tolist()):
        out[index] = x[position]
    return out


@fk.target(
    reference=lambda q, k: q * k.repeat_interleave(len(q) // len(k), 0),
    inputs={"q": fk.tensor("H D"), "k": fk.tensor("G D")},
    dims={"H": (1, 16), "G": (1, 8), "D": (1, 64)},
    where=lambda H, G: H % G == 0,
)
def grouped_heads_bug(q, k):
    """Maps a query head to its group by the remainder, where the quotient is meant."""
    return q * k[torch.arange(len(q), device=q.device) % len(k)]


@fk.target(
    reference=lambda x, weight: x * weight if weight is not None else x * 1,
    inputs={"x": fk.tensor("M N"), "weight": fk.tensor("N", optional=True)},
    dims={"M": (1, 16), "N": (1, 600)},
)
def vector_tail_bug(x, weight):
    """The half-precision path works on eight elements at once, and its tail forgets the weight."""
    out = x * weight if weight is not None else x.clone()
    if x.element_size() == 2 and (tail := x.shape[1] % 8):
        out[:, -tail:] = x[:, -tail:]
    return out
