"""Runs the reference's model on a case's tensors."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from fuzzkern.model.shapes import Dims
from fuzzkern.model.trace import TooCostly
from fuzzkern.runtime.randomness import Draw
from fuzzkern.synth import modules
from fuzzkern.synth.blame import fuzzkerns_code, users_code
from fuzzkern.synth.dims import values_of
from fuzzkern.synth.plan import Plan
from fuzzkern.synth.shared_draws import SharedDraws
from fuzzkern.synth.task import Task, Values

TRAINING = "training"
"""The input that says which mode the models are in, where both modes are compared."""
Given = Mapping[str, Any]
_DEVICES = re.compile(rb"cuda|cpu")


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
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    for setting in settings:
        setattr(*setting, False)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_deterministic, warn_only=was_deterministic)
        for setting, value in zip(settings, before, strict=True):
            setattr(*setting, value)


class Reference:
    def __init__(self, task: Task, plan: Plan) -> None:
        self.task, self.plan = task, plan
        task.hold_lists(plan.lists)
        self._relocates = bool(_DEVICES.search(task.path.read_bytes()))
        self._construction = functools.lru_cache(8)(task.construction)
        self.latest_draws: tuple[Hashable, list[Draw]] = None, []
        """The `call_form` of the latest run, and what that drew, if the plan says that it draws."""
        self._last: dict[Hashable, tuple[nn.Module, dict[str, torch.Tensor]]] = {}

    def sizes(self, dims: Dims) -> Values:
        return values_of(self.plan.sizes, dims)

    def is_training(self, given: Given) -> bool:
        return given.get(TRAINING, self.plan.training[0])

    def call_form(self, given: Given) -> Hashable:
        """What a call's random draws may depend on."""
        each = (given[name] for name in self.plan.arguments)
        forms = ((x.dtype, x.shape) if torch.is_tensor(x) else x for x in each)
        return self.sizes(given), self.is_training(given), *forms

    def device(self, given: Given) -> torch.device:
        return next(value.device for value in given.values() if torch.is_tensor(value))

    def arguments(self, given: Given) -> list[Any]:
        """The arguments of `forward` for a case, nested as `get_inputs` nests them."""
        with modules.unwatched():
            leaves, nesting = tree_flatten(self.task.template(self.sizes(given)))
        for name, argument in self.plan.arguments.items():
            leaves[argument.position] = int(given[name]) if argument.is_number else given[name]
        return tree_unflatten(leaves, nesting)

    def initial(self, path: str, dims: Dims) -> torch.Tensor:
        """The values that the constructor gives the parameter or buffer at `path`."""
        return self._built(self.sizes(dims))[1][path].detach()

    def check_room(self, dims: Dims) -> None:
        """Raises TooCostly if `dims` exceed the memory cap, as small inputs' product may."""
        if any(dims[name] > size for name, size in self.plan.largest.items()):
            if self.task.dry_run(self.sizes(dims)).elements > self.plan.elements:
                raise TooCostly("this size does not fit the memory cap")

    def _built(self, sizes: Values) -> tuple[nn.Module, dict[str, torch.Tensor]]:
        """The last model serves for all sizes that do not change what its constructor gets."""
        with modules.Relocated("cpu"):
            key = self._construction(sizes)
        if key not in self._last:
            self._last = {key: self._build(sizes)}
        return self._last[key]

    def _build(self, sizes: Values) -> tuple[nn.Module, dict[str, torch.Tensor]]:
        model = self.task.model(sizes)
        return model, modules.tensors_of(model)

    def run(self, given: Given) -> list[Any]:
        """Returns the model's outputs, and leaves in `given` what the plan lists as updated."""
        with fuzzkerns_code(str(self.device(given))):
            return self._run(given)

    def _run(self, given: Given) -> list[Any]:
        plan, device = self.plan, self.device(given)
        written = [name for name, entry in plan.state.items() if entry.overwritten]
        written += [n for n, a in plan.arguments.items() if a.overwritten and n not in plan.updated]
        own = {**given, **{name: given[name].clone() for name in written}}
        with modules.unwatched():
            self.check_room(given)
            model, initial = (self._build if plan.stateful else self._built)(self.sizes(given))
            state = {entry.path: own[name] for name, entry in plan.state.items()}
            others = initial.keys() - state.keys()
            state |= {path: initial[path].detach().to(device, copy=True) for path in others}
            modules.set_mode(model, self.is_training(given))
            arguments = self.arguments(own)
        with contextlib.ExitStack() as stack, grad_mode(given), exact_torch():
            stack.enter_context(modules.restored(model))
            stack.enter_context(modules.holding(model, state))
            if self._relocates:
                stack.enter_context(modules.Relocated(device))
            if plan.draws:
                torch.empty(0, dtype=torch.float32)  # It is then widened, and draws as written.
                shared = stack.enter_context(SharedDraws(device))
            outputs = modules.outputs_of(model, arguments, device)
            if plan.draws:
                self.latest_draws = self.call_form(given), shared.draws
            buffers = [name for name in plan.updated if name in plan.state]
            final = modules.tensors_of(model) if buffers else {}
            for name in buffers:
                with users_code():
                    given[name].copy_(final[plan.state[name].path].detach())
        return exact_backward(outputs)


def grad_mode(given: Given) -> torch.set_grad_enabled:
    """Autograd is on only for a case that asks for gradients, since a model may branch on it."""
    return torch.set_grad_enabled(any(getattr(x, "requires_grad", False) for x in given.values()))


def exact_backward(outputs: list[Any]) -> list[Any]:
    """Makes the backward pass from these outputs run under `exact_torch`, and returns them."""
    stack = contextlib.ExitStack()

    def begin(_: torch.Tensor) -> None:
        stack.enter_context(exact_torch())
        torch.autograd.Variable._execution_engine.queue_callback(stack.close)

    for output in outputs:
        if torch.is_tensor(output) and output.grad_fn:
            output.register_hook(begin)
    return outputs
