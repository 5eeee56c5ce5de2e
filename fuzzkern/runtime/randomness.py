"""Gives every run of one call the same random numbers from torch, and sees which it draws."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

RANDOM_OPERATORS = frozenset(
    """rand randn randint rand_like randn_like randint_like randperm random_ uniform uniform_ normal
    normal_ bernoulli bernoulli_ native_dropout _fused_dropout multinomial exponential_ cauchy_
    geometric_ log_normal_ poisson binomial _standard_gamma _sample_dirichlet
    rrelu_with_noise""".split()  # noqa: SIM905
)


class Draw(NamedTuple):
    """A random operator with the layout of its result, which decides where each number goes."""

    operator: str
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@contextlib.contextmanager
def seeded(device: str, seed: int) -> Iterator[None]:
    """Seeds the CPU's and the device's generators, and restores them after the block."""
    generators = [torch.default_generator]
    if device != "cpu" and not _is_capturing():
        current = torch.cuda.current_device()  # This also creates the generators.
        index = torch.device(device).index
        generators.append(torch.cuda.default_generators[current if index is None else index])
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed % 2**63)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            # A CUDA generator asks about its stream, which raises once the device has faulted.
            with contextlib.suppress(RuntimeError):
                generator.set_state(state)


def _is_capturing() -> bool:
    """A device's generator cannot be seeded while a CUDA graph is captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def draw_of(operator: Any, result: Any) -> Draw:
    drawn = result[0] if isinstance(result, tuple) else result
    return Draw(operator._opname, drawn.shape, drawn.stride(), drawn.dtype, drawn.device)
