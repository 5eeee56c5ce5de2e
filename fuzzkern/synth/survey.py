"""Infers a `Plan` from the reference model alone: dims, inputs, parameters, dtypes and modes."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fuzzkern.errors import HarnessError
from fuzzkern.model.dtypes import DEFAULT_DTYPES, dtype_name
from fuzzkern.model.trace import Unrunnable
from fuzzkern.synth import draws, modules
from fuzzkern.synth.blame import fuzzkerns_code
from fuzzkern.synth.dims import Inference, Shapes, values_of
from fuzzkern.synth.plan import BYTES_PER_ELEMENT, Argument, Plan, State
from fuzzkern.synth.reference import TRAINING
from fuzzkern.synth.task import Task, Values

_REDUCED = {"cpu": 2**15, "cuda": 2**20}
"""Elements. A GPU takes no longer over these than over a few, and they leave whole tiles."""
_SMALLER = 2**11
_STATISTICS = ("running_mean", "running_var")


def survey(task: Task, device: str, memory: int, tick: Callable[[], None]) -> Plan:
    """Returns the plan. Raises what the reference raises, or Unrunnable if it is of no use."""
    inference, name = Inference(task, tick), _Namer()
    declared = inference.run(())
    if declared.error and re.search(r"(?i)\bmeta\b", str(declared.error)):
        raise Unrunnable(f"the reference's sizes cannot be inferred: {declared.error}")
    if declared.error:
        raise declared.error
    if not any(map(torch.is_tensor, declared.inputs)):
        raise HarnessError(f"{task.module.__file__}: get_inputs returns no tensor")
    labels = [name(label) for label in _labels(task)]
    sizes, shapes = inference.sizes(name)
    most = memory // BYTES_PER_ELEMENT
    steps: list[tuple[dict[str, int], int]] = []
    for dims, run in inference.smaller_sizes(sizes):
        steps.append((dims, run.elements))
        if run.elements <= min(most, _SMALLER):
            break
    if (least := steps[-1][1]) > most:
        raise Unrunnable(
            "the smallest size that could be inferred needs"
            f" {least * BYTES_PER_ELEMENT / 2**30:.2f} GB; raise --memory-gb"
        )
    smaller = steps[-1][0]
    largest, reduced = (
        next((dims for dims, elements in steps if elements <= min(limit, most)), smaller)
        for limit in (most, _REDUCED[device.partition(":")[0]])
    )
    tick()
    trial = _Trial(task, values_of(sizes, smaller))
    floats = [leaf.dtype for leaf in declared.inputs if _is_float(leaf)]
    working = dtype_name(floats[0] if floats else torch.float32)
    arguments = {
        labels[at]: replace(argument, overwritten=at in trial.overwritten)
        for at, argument in _arguments(task, shapes, working).items()
    }
    state = {
        name(path): State(
            path,
            shapes[path],
            isinstance(tensor, nn.Parameter) or path.endswith(_STATISTICS),
            path in trial.overwritten,
        )
        for path, tensor in declared.state.items()
        if _is_float(tensor)
    }
    dtypes = [working] if working == "float64" else [*dict.fromkeys([working, *DEFAULT_DTYPES])]
    outputs = {dtype: trial.output_dtypes(dtype, dtype == working) for dtype in dtypes}
    for dtype in dtypes[1:] if device != "cpu" else ():  # A GPU has more half operators.
        like = [dtype if output == working else output for output in outputs[working] or ()]
        outputs[dtype] = outputs[dtype] or like
    dtypes = [dtype for dtype in dtypes if outputs[dtype] is not None]
    stated: list[str | None] = []
    for found in zip(*(outputs[dtype] or () for dtype in dtypes), strict=True):
        stated.append(
            "dtype" if list(found) == dtypes else found[0] if len({*found}) == 1 else None
        )
    precision = "tf32 convolutions" if declared.unfolded else None
    precision = "tf32" if torch.backends.cuda.matmul.allow_tf32 else precision
    plan = Plan(sizes, arguments, state, dtypes, stated, precision, reduced, smaller, largest, most)
    return replace(plan, training=trial.modes, stateful=trial.stateful)


class _Namer:
    """Makes unique identifiers, since inputs, parameters and dims all become keyword arguments."""

    def __init__(self) -> None:
        self._taken = {TRAINING}

    def __call__(self, wanted: str) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", wanted)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _labels(task: Task) -> list[str]:
    """A name for each leaf of the inputs, from the signature of `forward`."""
    parameters = list(inspect.signature(task.model_class.forward).parameters.values())[1:]
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    labels = []
    for at, given in enumerate(task.template(())):
        name, count = names[at] if at < len(names) else f"input_{at}", len(tree_leaves(given))
        labels += [name] if count == 1 else [f"{name}_{part}" for part in range(count)]
    return labels


def _arguments(task: Task, shapes: Shapes, working: str) -> dict[int, Argument]:
    found, drawn = {}, draws.describe_inputs(task)
    for at, given in enumerate(task.dry_run(()).inputs):
        if torch.is_tensor(given):
            dtype = dtype_name(given.dtype)
            order = sorted(range(given.dim()), key=lambda axis: given.stride()[-1 - axis])
            permuted = all(given.stride()) and not given.is_contiguous() and order != sorted(order)
            fixed = None if dtype == working else dtype
            found[at] = Argument(at, shapes[at], fixed, order * permuted, **drawn[at])
        elif isinstance(given, float):
            found[at] = Argument(at)
    return found


class _Trial:
    """Runs the model on the host at a small size, for what a dry run cannot show."""

    def __init__(self, task: Task, sizes: Values) -> None:
        self._task, self._sizes = task, sizes
        self.overwritten: set[int | str] = set()
        inference, training = (self._run(mode, 0) for mode in (False, True))
        if not _equal(inference, self._run(False, 1)):
            raise Unrunnable("the reference draws random numbers even in eval mode")
        both = not _equal(inference, training) and _equal(training, self._run(True, 1))
        self.modes = [False, True] if both else [False]
        self.stateful = False
        for mode in self.modes:
            model = task.model(sizes)
            self.stateful |= not _equal(*(self._run(mode, 0, model=model) for _ in range(2)))

    def _run(
        self,
        training: bool,
        seed: int,
        dtype: torch.dtype | None = None,
        model: nn.Module | None = None,
    ) -> list[Any]:
        with modules.seeded(0):
            inputs = self._task.inputs(self._sizes, "cpu")
        model = self._task.model(self._sizes) if model is None else model
        if dtype is not None:
            inputs = tree_map_only(
                torch.Tensor, lambda x: x.to(dtype) if _is_float(x) else x, inputs
            )
            for tensor in filter(_is_float, modules.tensors_of(model).values()):
                tensor.data = tensor.to(dtype)
        modules.set_mode(model, training)
        given: dict[Any, Any] = dict(enumerate(tree_leaves(inputs))) | modules.tensors_of(model)
        before = {key: x.detach().clone() for key, x in given.items() if torch.is_tensor(x)}
        try:
            with fuzzkerns_code(), modules.seeded(seed), modules.Relocated("cpu"), torch.no_grad():
                outputs = modules.outputs_of(model, inputs, "cpu")
        except Exception:
            if not training:
                raise
            return self._run(False, seed)  # Such as batch statistics of a single sample.
        self.overwritten |= {key for key, old in before.items() if not _equal([old], [given[key]])}
        return tree_map_only(torch.Tensor, torch.clone, outputs)

    def output_dtypes(self, dtype: str, declared: bool) -> list[str | None] | None:
        """Each output's dtype, or None if the reference cannot run in `dtype`."""
        try:
            with fuzzkerns_code():
                outputs = self._run(False, 0, None if declared else getattr(torch, dtype))
        except Exception:
            return None
        if others := [out for out in outputs if out is not None and not torch.is_tensor(out)]:
            kind = type(others[0]).__name__
            raise HarnessError(f"{self._task.module.__file__}: Model returns a {kind}")
        return [out if out is None else dtype_name(out.dtype) for out in outputs]


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def _equal(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(
        torch.equal(modules.as_bytes(a), modules.as_bytes(b))
        for a, b in zip(first, second, strict=True)
        if torch.is_tensor(a)
    )
