"""Runs a model on meta tensors, which have a shape and take no memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fuzzkern.model.blame import own_code
from fuzzkern.runtime.modes import Mode
from fuzzkern.synth import meta_results
from fuzzkern.synth.modules import SEED, Relocated, seeded
from fuzzkern.synth.recurrent import WholeSequences

_MOST_INTEGERS = 2**21
_REPEATS = 160
"""So many operators in a row, with no new kind and no new parameter among them, are a loop."""
_MANY_CELLS = 16


class Looping(BaseException):
    """Ends a dry run early. It is no `Exception`, so that the model cannot catch it."""


@dataclass
class DryRun:
    inputs: list[Any] = field(default_factory=list)
    """The leaves of what `get_inputs` returns."""
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    largest: int = 0
    """Elements of the largest intermediate."""
    unfolded: int = 0
    """Elements of the largest matrix into which a convolution unfolds one sample."""
    error: Exception | None = None
    guessed: bool = False
    """An integer was read from a meta tensor, and taken to be 1."""
    was_ended: bool = False
    """It was ended inside a long loop, so that what follows the loop is unknown."""
    cells: int = 0
    """The steps of torch's recurrent operators, over all their layers and directions."""

    @property
    def loops(self) -> bool:
        return self.was_ended or self.cells > _MANY_CELLS

    @cached_property
    def shapes(self) -> dict[int | str, tuple[int, ...]]:
        named: Mapping[Any, Any] = dict(enumerate(self.inputs)) | self.state
        return {key: tuple(leaf.shape) for key, leaf in named.items() if torch.is_tensor(leaf)}

    @cached_property
    def given(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def elements(self) -> int:
        """The elements that the oracle keeps copies of. An unfolded matrix exists only once."""
        return self.given + self.largest + self.unfolded // 16


class MetaTensors(Mode):
    """Makes new tensors meta tensors, however they are asked for, and records the sizes.

    Unless `real_floats` is None, integers keep their values, and so do floating tensors of up to so
    many elements. Lengths and offsets can then decide shapes, as they do in a real run.
    """

    def __init__(self, run: DryRun, real_floats: int | None) -> None:
        super().__init__()
        self._run, self.real_floats = run, real_floats
        self._seen: set[Any] | None = None
        self._unused: set[int] = set()
        self._repeats = 0

    def stop_at_a_loop(self, state: Iterable[torch.Tensor]) -> None:
        self._seen, self._unused = set(), set(map(id, state))

    def add_cells(self, count: int) -> None:
        self._run.cells += count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = _tensors((*args, *kwargs.values()))
        self._count(func, given)
        if func._opname == "_local_scalar_dense" and args[0].is_meta:
            self._run.guessed |= not args[0].is_floating_point()
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        has_values = self.real_floats is not None and not any(x.is_meta for x in given)
        if has_values and (func.is_view or func._schema.is_mutable):
            return func(*args, **kwargs)
        try:
            moved = args, kwargs
            if not all(x.is_meta for x in given):
                moved = tree_map_only(torch.Tensor, _as_meta, moved)
            result = meta_results.remembered(func, *moved, partial(_on, "meta", func, *moved))
        except RuntimeError:  # Its result's shape may depend on the values.
            if not has_values:
                raise
            return _on("cpu", func, args, kwargs)
        made = _tensors((result,))
        if func._opname == "convolution" and 0 in made[0].shape[2:]:  # Torch 2.11 allows it.
            raise RuntimeError("the convolution's window is larger than its input")
        self._note_sizes(func._opname, args, made)
        return _on("cpu", func, args, kwargs) if has_values and self._keeps(made) else result

    def _keeps(self, made: list[torch.Tensor]) -> bool:
        floats = self.real_floats or 0
        return all(x.numel() <= (floats if x.is_floating_point() else _MOST_INTEGERS) for x in made)

    def _count(self, func: Any, given: list[torch.Tensor]) -> None:
        if self._seen is None:
            return
        used = self._unused.intersection(map(id, given))
        self._repeats = 0 if used or func not in self._seen else self._repeats + 1
        self._unused -= used
        self._seen.add(func)
        if self._repeats > _REPEATS:
            raise Looping

    @own_code()
    def _note_sizes(self, name: str, args: Any, made: list[torch.Tensor]) -> None:
        run = self._run
        run.largest = max([run.largest, *(tensor.numel() for tensor in made)])
        if name == "convolution":
            places = (args[0] if args[6] else made[0]).shape[2:].numel()
            run.unfolded = max(run.unfolded, places * args[1].shape[1:].numel())
        if "scaled_dot_product" in name:  # The witnesses make the scores.
            run.largest = max(run.largest, args[0].shape[:-1].numel() * args[1].shape[-2])


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """Those among an operator's arguments or results, also inside lists."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_meta else tensor.to("meta")


def _on(device: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs | ({"device": torch.device(device)} if "device" in kwargs else {}))


@contextlib.contextmanager
def on_meta(run: DryRun | None = None, real_floats: int | None = None) -> Iterator[MetaTensors]:
    device = "meta" if real_floats is None else "cpu"
    mode = MetaTensors(run or DryRun(), real_floats)
    sequences = WholeSequences(mode.add_cells)
    with torch.device(device), Relocated(device), sequences, mode, seeded(SEED):
        yield mode
