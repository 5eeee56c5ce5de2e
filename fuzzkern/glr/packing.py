"""Packed sequences: several in one row of the batch, between the boundaries `cu_seqlens`."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor


def count_sequences(cu_seqlens: Tensor, batch: int, length: int) -> int:
    """Checks all that can be checked without reading the boundaries."""
    if not isinstance(cu_seqlens, Tensor) or cu_seqlens.dtype not in (torch.int32, torch.int64):
        found = getattr(cu_seqlens, "dtype", type(cu_seqlens).__name__)
        raise TypeError(f"cu_seqlens must be an int32 or int64 tensor, not {found}")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) < (2 if length else 1):
        shape = tuple(cu_seqlens.shape)
        raise ValueError(f"cu_seqlens must have shape (N + 1,) for N sequences, not {shape}")
    if batch != 1:
        raise ValueError(f"B must be 1 with cu_seqlens, not {batch}")
    return len(cu_seqlens) - 1


def read_lengths(cu_seqlens: Tensor, length: int) -> list[int]:
    """Each sequence's length. Waits for the device, if the boundaries are on one."""
    bounds = cu_seqlens.tolist()
    if bounds[0] != 0 or bounds[-1] != length:
        raise ValueError(
            f"cu_seqlens must run from 0 to T = {length}, not from {bounds[0]} to {bounds[-1]}"
        )
    for start, end in pairwise(bounds):
        if end < start:
            raise ValueError(f"cu_seqlens must not decrease, but {end} follows {start}")
    return [end - start for start, end in pairwise(bounds)]


def safe_bounds(cu_seqlens: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """An int64 copy that kernels can trust, and whether it is the original. Does not wait.

    Bad boundaries are replaced by ones that give every token to the first sequence.
    """
    bounds = cu_seqlens.long()
    valid = (bounds[0] == 0) & (bounds[-1] == length) & (bounds[:-1] <= bounds[1:]).all()
    bounds = torch.where(valid, bounds, length)
    bounds[:1].zero_()
    return bounds, valid


def each_sequence(
    run: Callable[..., tuple[Tensor, Tensor]],
    tokens: tuple[Tensor | None, ...],
    states: Tensor,
    lengths: list[int],
) -> tuple[Tensor, Tensor]:
    """Calls `run(*tokens, state)` on each sequence alone, and joins the outputs and the states."""
    parts = [[None] * len(lengths) if x is None else x.split(lengths, 1) for x in tokens]
    results = [run(*sequence) for sequence in zip(*parts, states.split(1), strict=True)]
    return torch.cat([o for o, _ in results], 1), torch.cat([final for _, final in results])
