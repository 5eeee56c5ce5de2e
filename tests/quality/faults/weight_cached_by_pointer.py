"""Caches the converted weight by its address, and so misses an update in place."""

import torch

import fuzzkern as fk

GATE = "ORD-02"
CACHE = {}


def reference(x, w):
    return x * w


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "w": fk.tensor("N")},
    dims={"M": (1, 64), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def weight_cached_by_pointer(x, w):
    key = (w.data_ptr(), w.shape, w.stride(), w.dtype)
    if CACHE.get("key") != key:
        # Holding the original keeps its address from being given to another tensor.
        CACHE.update(key=key, original=w, converted=w.to(torch.float32, copy=True))
    return (x.float() * CACHE["converted"]).to(x.dtype)
