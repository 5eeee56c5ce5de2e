"""Gives a model whose `forward` draws random numbers, and its candidate, the same ones."""

from __future__ import annotations

from typing import Any

import torch

from fuzzkern.runtime.modes import Mode
from fuzzkern.runtime.randomness import RANDOM_OPERATORS, Draw, draw_of

_SHAREABLE = {"rand", "randn", "rand_like", "randn_like", "uniform_", "normal_"}
"""They read no tensor's values, so a widened reference draws them in the dtype as written."""


class SharedDraws(Mode):
    """Starts each draw from the generator's seed, so that draws of one form are equal: a candidate
    that draws two states the other way round is as right. It lists them too."""

    def __init__(self, device: str | torch.device) -> None:
        super().__init__()
        self._generators = [torch.default_generator]
        if (device := torch.device(device)).type == "cuda":
            current = torch.cuda.current_device()  # This also creates the generators.
            index = current if device.index is None else device.index
            self._generators.append(torch.cuda.default_generators[index])
        self.draws: list[Draw] = []
        self.are_shareable = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._opname not in RANDOM_OPERATORS:
            return func(*args, **kwargs)
        self.are_shareable &= func._opname in _SHAREABLE and kwargs.get("generator") is None
        for generator in self._generators:
            generator.manual_seed(generator.initial_seed())
        result = func(*args, **kwargs)
        self.draws.append(draw_of(func, result))
        return result


def difference(of_reference: list[Draw], of_candidate: list[Draw]) -> str:
    """Why the two cannot be compared, or an empty string."""

    def listed(draws: list[Draw]) -> str:
        each = (f"{d.operator} of {d.dtype} {list(d.shape)} on {d.device.type}" for d in draws)
        return ", ".join(each)[:200] or "nothing from torch"

    if of_reference == of_candidate:
        return ""
    return (
        "the reference's forward draws random numbers that the candidate does not share: it draws"
        f" {listed(of_reference)}, and the candidate {listed(of_candidate)}"
    )
