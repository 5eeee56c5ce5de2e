"""Runs the reference's model on a case's tensors."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

from fuzzkern.model.shapes import Dims
from fuzzkern.model.trace import TooCostly
from fuzzkern.synth import modules
from fuzzkern.synth.blame import fuzzkerns_code
from fuzzkern.synth.dims import values_of
from fuzzkern.synth.plan import Plan
from fuzzkern.synth.task import Task, Values

TRAINING = "training"
"""The input that says which mode the models are in, where both modes are compared."""
Given = Mapping[str, Any]
_HARD_CODES = re.compile(rb"cuda|cpu|\.float\b|float32")


@contextlib.contextmanager
def exact_torch() -> Iterator[None]:
    """Turns off what makes torch's own operators inexact or unrepeatable: cuDNN, with its tf32,
    Winograd and FFT convolutions, half-precision partial sums, and atomics."""
    matmul = torch.backends.cuda.matmul
    settings = [
        (torch.backends.cudnn, "enabled"),
        (matmul, "allow_fp16_reduced_precision_reduction"),
        (matmul, "allow_bf16_reduced_precision_reduction"),
        (torch.utils.deterministic, "fill_uninitialized_memory"),
    ]
    before = [getattr(*setting) for setting in settings]
    for setting in settings:
        setattr(*setting, False)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False, warn_only=False)
        for setting, value in zip(settings, before, strict=True):
            setattr(*setting, value)


class Reference:
    def __init__(self, task: Task, plan: Plan) -> None:
        self.task, self.plan = task, plan
        self._relocates = bool(_HARD_CODES.search(Path(str(task.module.__file__)).read_bytes()))
        self._built = functools.lru_cache(1)(self._build)

    def sizes(self, dims: Dims) -> Values:
        return values_of(self.plan.sizes, dims)

    def is_training(self, given: Given) -> bool:
        return given.get(TRAINING, self.plan.training[0])

    def device(self, given: Given) -> torch.device:
        return next(value.device for value in given.values() if torch.is_tensor(value))

    def arguments(self, given: Given) -> list[Any]:
        """The arguments of `forward` for a case, nested as `get_inputs` nests them."""
        with _disable_current_modes():
            leaves, nesting = tree_flatten(self.task.template(self.sizes(given)))
        for name, argument in self.plan.arguments.items():
            leaves[argument.position] = given[name]
        return tree_unflatten(leaves, nesting)

    def initial(self, path: str, dims: Dims) -> torch.Tensor:
        """The values that the constructor gives the parameter or buffer at `path`."""
        return self._built(self.sizes(dims))[1][path]

    def check_room(self, dims: Dims) -> None:
        """Raises TooCostly if `dims` exceed the memory cap, as small inputs' product may."""
        if any(dims[name] > size for name, size in self.plan.largest.items()):
            if self.task.dry_run(self.sizes(dims)).elements > self.plan.elements:
                raise TooCostly("this size does not fit the memory cap")

    def _build(self, sizes: Values) -> tuple[nn.Module, dict[str, torch.Tensor]]:
        model = self.task.model(sizes)
        return model, {path: tensor.data for path, tensor in modules.tensors_of(model).items()}

    def run(self, given: Given, wide: bool) -> list[Any]:
        """Returns the model's outputs. With `wide`, the floating tensors are float64."""
        with fuzzkerns_code(str(self.device(given))):
            return self._run(given, wide)

    def _run(self, given: Given, wide: bool) -> list[Any]:
        plan, device = self.plan, self.device(given)
        written = [n for n, entry in (plan.arguments | plan.state).items() if entry.overwritten]
        given = {**given, **{name: given[name].clone() for name in written}}
        with _disable_current_modes():
            self.check_room(given)
            model, initial = (self._build if plan.stateful else self._built)(self.sizes(given))
            state = {entry.path: given[name] for name, entry in plan.state.items()}
            for path, tensor in modules.tensors_of(model).items():
                if path in initial:
                    tensor.data = (
                        state[path] if path in state else initial[path].to(device, copy=True)
                    )
            modules.set_mode(model, self.is_training(given))
            arguments = self.arguments(given)
        with contextlib.ExitStack() as stack, torch.no_grad(), exact_torch():
            if self._relocates:
                stack.enter_context(modules.Relocated(device, wide))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64 if wide else torch.float32)
            return modules.outputs_of(model, arguments, device)
