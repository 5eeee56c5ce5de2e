"""Hands native code a null pointer when there is no bias."""

import ctypes

import torch

import fuzzkern as fk

GATE = "RUN-01"
CPU_ONLY = True


def reference(x, bias):
    return x.clone() if bias is None else x + bias


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "bias": fk.tensor("N", optional=True)},
    dims={"M": (1, 64), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def bias_null_pointer(x, bias):
    host = None if bias is None else bias.float().cpu().contiguous()
    staged = torch.zeros(x.shape[1], dtype=torch.float32)
    ctypes.memmove(staged.data_ptr(), 0 if host is None else host.data_ptr(), staged.nbytes)
    return (x.float() + staged.to(x.device)).to(x.dtype)
