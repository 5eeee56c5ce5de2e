"""Keeps its output buffer, so that each call overwrites the result of the last."""

import functools

import torch

import fuzzkern as fk

GATE = "ORD-02"


def reference(x):
    return x.relu()


@functools.lru_cache(maxsize=1)
def workspace(shape, dtype, device):
    return torch.empty(shape, dtype=dtype, device=device)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def relu_reuses_output_buffer(x):
    return workspace(x.shape, x.dtype, x.device).copy_(x.relu())
