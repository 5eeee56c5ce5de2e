"""Runs a reference for real at a small size, for what a dry run cannot show."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fuzzkern.errors import HarnessError
from fuzzkern.model.dtypes import dtype_name
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime import randomness
from fuzzkern.runtime.memory import bits, read_all
from fuzzkern.runtime.modes import Mode
from fuzzkern.synth import modules
from fuzzkern.synth.blame import fuzzkerns_code
from fuzzkern.synth.reference import exact_torch
from fuzzkern.synth.shared_draws import SharedDraws
from fuzzkern.synth.task import Task, Values

Cast = Callable[[torch.Tensor], torch.Tensor]


class _Counter(Mode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


class Trial:
    """The model and one draw of its inputs. Each run gets copies of their tensors."""

    def __init__(self, task: Task, sizes: Values, device: str, tick: Callable[[], None]) -> None:
        """`tick` is called before each step that may be slow."""
        self._task, self._device, self._tick = task, device, tick
        tick()
        with modules.seeded(0):
            self.inputs = task.inputs(sizes, "cpu")
        tick()
        self._model = task.model(sizes)
        self._state = {p: x.detach().to(device) for p, x in modules.tensors_of(self._model).items()}
        self.draws = False
        """Whether `modes` has found that it draws random numbers which a candidate can share."""
        self.overwritten: set[int | str] = set()
        """The inputs by position, and the buffers by path, that some run has changed."""

    def modes(self) -> tuple[list[bool], bool]:
        """The modes that differ and are repeatable, and whether a second call answers anew."""
        inference, again = self.run(calls=2)
        if not equal(inference, *self.run(seed=1)):
            self.run(mode=(shared := SharedDraws(self._device)))
            if not (shared.are_shareable and equal(inference, *self.run(seed=1, torch_seed=0))):
                raise Unrunnable("the reference draws random numbers even in eval mode")
            self.draws = True
        stateful = not equal(inference, again)
        try:
            (training,) = self.run(training=True)
            if equal(inference, training):
                return [False], stateful
            other, again = self.run(training=True, seed=1, calls=2, torch_seed=self._fixed_seed())
        except Exception:  # Such as batch statistics of a single sample.
            return [False], stateful
        if not equal(training, other):
            return [False], stateful
        return [False, True], stateful or not equal(other, again)

    def _fixed_seed(self) -> int | None:
        """Torch's seed for another run in training mode, if that draws only what can be shared."""
        if not self.draws:
            return None
        self.run(training=True, mode=(shared := SharedDraws(self._device)))
        return 0 if shared.are_shareable else None

    def output_dtypes(self, cast: Cast = torch.clone) -> list[str | None]:
        (outputs,) = self.run(cast=cast)
        if others := [out for out in outputs if out is not None and not torch.is_tensor(out)]:
            raise HarnessError(f"{self._task.path}: Model returns a {type(others[0]).__name__}")
        return [out if out is None else dtype_name(out.dtype) for out in outputs]

    def operators(self) -> int:
        self.run(mode=(counter := _Counter()))
        return counter.count

    def accepts(self, inputs: list[Any], mode: Mode | None = None) -> bool:
        try:
            self.run(inputs=inputs, mode=mode)
        except Exception:
            return False
        return True

    def run(
        self,
        *,
        training: bool = False,
        seed: int = 0,
        torch_seed: int | None = None,
        calls: int = 1,
        cast: Cast = torch.clone,
        inputs: list[Any] | None = None,
        mode: Mode | None = None,
    ) -> list[list[Any]]:
        """The outputs of each of so many calls. `cast` makes each input's and parameter's copy."""
        model, device, found = self._model, self._device, []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return cast(tensor.detach().to(device))

        state = {path: cast(tensor) for path, tensor in self._state.items()}
        modules.set_mode(model, training)
        with fuzzkerns_code(device), modules.restored(model), modules.holding(model, state):
            for _ in range(calls):
                self._tick()
                given = tree_map_only(torch.Tensor, copy, inputs or self.inputs)
                before = {key: x.clone() for key, x in self.tensors(given).items()}
                with (
                    modules.seeded(seed),
                    randomness.seeded(device, seed if torch_seed is None else torch_seed),
                    modules.Relocated(device),
                    torch.no_grad(),
                    exact_torch(),
                    mode or contextlib.nullcontext(),
                ):
                    outputs = modules.outputs_of(model, given, device)
                self.overwritten.update(_changed(before, self.tensors(given)))
                found.append(tree_map_only(torch.Tensor, torch.clone, outputs))
        return found

    def tensors(self, inputs: list[Any]) -> dict[Any, torch.Tensor]:
        """Those of the inputs by position, and those of the model by path."""
        leaves = {at: x for at, x in enumerate(tree_leaves(inputs)) if torch.is_tensor(x)}
        return {**leaves, **modules.tensors_of(self._model)}


def _changed(before: dict[Any, torch.Tensor], after: dict[Any, torch.Tensor]) -> list[Any]:
    """The keys of the tensors that have kept their shape and not their bits. A device is read only
    once, since a deep model has hundreds."""
    kept = [key for key, new in after.items() if key in before and before[key].shape == new.shape]
    found, flags = [], {}
    for key in kept:
        old, new = before[key], after[key]
        if new.is_cpu or new.is_complex() or (old.dtype, old.device) != (new.dtype, new.device):
            found += [key] * (not modules.same_bits(old, new.to(old.device)))
        else:
            flags[key] = (bits(old) != bits(new)).any()
    return [*found, *itertools.compress(flags, read_all([*flags.values()]))]


def equal(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(
        modules.same_bits(a, b) for a, b in zip(first, second, strict=True) if torch.is_tensor(a)
    )
