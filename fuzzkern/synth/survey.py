"""Infers a `Plan` from the reference model alone: dims, inputs, parameters, dtypes and modes."""

from __future__ import annotations

import contextlib
import keyword
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fuzzkern.errors import HarnessError
from fuzzkern.model.dtypes import DEFAULT_DTYPES, dtype_name, is_float8
from fuzzkern.model.shapes import names_in
from fuzzkern.model.trace import Unrunnable
from fuzzkern.synth import draws, modules, quantised
from fuzzkern.synth.blame import fuzzkerns_code
from fuzzkern.synth.dims import Inference, Shapes, values_of
from fuzzkern.synth.dry_run import DryRun
from fuzzkern.synth.integer_lists import released
from fuzzkern.synth.plan import BYTES_PER_ELEMENT, Argument, Plan, Role, Size, State
from fuzzkern.synth.reference import TRAINING
from fuzzkern.synth.task import NEEDS_DATA, Task
from fuzzkern.synth.trial import Trial, equal

_REDUCED = {"cpu": 2**15, "cuda": 2**20}
"""Elements. A GPU takes no longer over these than over a few, and they leave whole tiles."""
_MANY_DIMS = 4
_SMALLER = 2**11
_ON_HOST = 2**18
"""A trial of more elements runs on the device."""
_WEIGHTS_FIT = 4
"""Weights that cannot be made smaller take this many times less memory than results do."""
_LONG_LOOP, _SHORT_LOOP = 128, 4
"""A looping reference keeps so many trips: two chunks of a sequence, and a few of anything else."""
_LOOP_LIMITS = ((1000, _LONG_LOOP), (2500, 16))
"""Above so many operators, a sequence is halved down to so many trips. A witness takes a
millisecond for each operator."""
_CELLS, _MOST_CELLS = 48, 192
"""Of torch's recurrent operators, in most cases and in a long one. Each is a dozen operators."""
_STATISTICS = ("running_mean", "running_var")
_HALVES = ("bfloat16", "float16")


def survey(
    task: Task, device: str, memory: int, tick: Callable[[], None], frees_axes: bool = False
) -> Plan:
    """Returns the plan. Raises what the reference raises, or Unrunnable if it is of no use."""
    try:
        return _Survey(task, device, memory, Inference(task, tick, frees_axes)).plan()
    except Exception:
        if not task.dry_run(()).was_ended:
            raise
    task.stops_at_loops = False  # What follows the loop may tie sizes.
    task.dry_run.cache_clear()
    return survey(task, device, memory, tick, frees_axes)


class _Survey:
    def __init__(self, task: Task, device: str, memory: int, inference: Inference) -> None:
        self._task, self._device, self._inference = task, device, inference
        self._most, self._name = memory // BYTES_PER_ELEMENT, _Namer()
        self._declared = declared = inference.run(())
        if declared.error and NEEDS_DATA.search(str(declared.error)):
            raise Unrunnable(f"the reference's sizes cannot be inferred: {declared.error}")
        if declared.error:
            raise declared.error
        if not any(map(torch.is_tensor, declared.inputs)):
            raise HarnessError(f"{task.path}: get_inputs returns no tensor")
        self._labels = [self._name(label) for label in task.labels()]
        self._sizes, self._shapes = inference.sizes(self._name)
        self._name.taken.update(self._sizes)

    def plan(self) -> Plan:
        task, sizes = self._task, self._sizes
        steps = self._steps()
        trial, outputs = self._smallest_trial(steps)
        smaller, least = steps[-1][0], steps[-1][1].elements
        limit = min(_REDUCED[self._device.partition(":")[0]], self._most)
        if self._device != "cpu":
            # Many dims need room to stay as wide as a tile. So does the rest, beside fixed weights.
            is_roomy = len(sizes) >= _MANY_DIMS and not self._declared.unfolded
            limit = max(min(limit * (1 + 3 * is_roomy), self._most), least * 5 // 4)
        largest, reduced = (
            next((dims for dims, run in steps if run.elements <= elements), smaller)
            for elements in (max(self._most, limit), limit)
        )
        if self._declared.was_ended:
            reduced = self._with_short_loops(reduced, smaller)
        reduced, longest = self._with_few_cells(reduced, smaller)
        training, stateful = trial.modes()
        working = _working_dtype(self._declared, outputs)
        roles, written = self._roles(trial), trial.overwritten
        arguments = {
            self._labels[at]: replace(argument, overwritten=at in written, role=roles.get(at, ""))
            for at, argument in _arguments(task, self._shapes, working).items()
        }
        state = {
            self._name(path): self._state(path, working, path in written, roles.get(path, ""))
            for path, tensor in self._declared.state.items()
            if modules.is_state(path, tensor)
        }
        dtypes, stated = self._dtypes(trial, working, outputs)
        precision = "tf32 convolutions" if self._declared.unfolded else None
        precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else precision
        most = max(self._most, 2 * least)
        return replace(
            Plan(
                sizes, arguments, state, dtypes, stated, precision, reduced, smaller, largest, most
            ),
            training=training,
            stateful=stateful,
            updated=[name for name, entry in (arguments | state).items() if entry.overwritten],
            loops=self._declared.loops,
            longest=longest,
            draws=trial.draws,
            lists=task.held_lists,
            backward=task.is_backward,
            contiguous=task.states_types,
            workloads=[*self._workloads()],
            takes_floats=not task.states_types and _takes_floats(trial, working),
        )

    def _steps(self) -> list[tuple[dict[str, int], DryRun]]:
        """Ever smaller sizes, down to one that is quick even in an interpreter."""
        inputs = [shape for key, shape in self._shapes.items() if isinstance(key, int)]
        batch = inputs[0][0] if inputs[0][2:] else ""
        widths = {name for shape in inputs if shape[2:] for name in names_in(shape[-1])}
        widths = set() if self._declared.unfolded else widths
        steps = []
        for dims, run in self._inference.smaller_sizes(self._sizes, batch, widths):
            steps.append((dims, run))
            if run.elements <= min(self._most, _SMALLER):
                break
        weights = min(run.elements, 2 * run.given)  # With a transpose or a cast of them.
        if (least := run.elements - weights + weights // _WEIGHTS_FIT) > self._most:
            raise Unrunnable(
                "the smallest size that could be inferred needs"
                f" {least * BYTES_PER_ELEMENT / 2**30:.2f} GB; raise --memory-gb"
            )
        return steps

    def _smallest_trial(
        self, steps: list[tuple[dict[str, int], DryRun]]
    ) -> tuple[Trial, list[str | None]]:
        """Drops the last `steps` while the reference, with real values, refuses them."""
        while True:
            try:
                trial = self._trial(steps[-1][0])
                return trial, trial.output_dtypes()
            except Exception:
                if len(steps) == 1 or steps[-2][1].elements > _REDUCED["cuda"]:
                    raise
                steps.pop()

    def _trial(self, dims: dict[str, int]) -> Trial:
        values = values_of(self._sizes, dims)
        device = "cpu" if self._inference.run(values).elements <= _ON_HOST else self._device
        return Trial(self._task, values, device, self._inference.tick)

    def _with_short_loops(self, reduced: dict[str, int], smaller: dict[str, int]) -> dict[str, int]:
        """Sizes the dims over which the reference loops in Python: halved while it is slow."""
        least, looped = self._trial(smaller).operators(), []
        for name in (name for name in reduced if self._sizes[name].declared > smaller[name]):
            with contextlib.suppress(Exception):  # The reference refuses that size.
                if self._trial(smaller | {name: 2 * smaller[name]}).operators() > 1.3 * least:
                    looped.append(name)
        dims, looped = dict(reduced), sorted(looped, key=lambda name: self._sizes[name].declared)

        def resized(name: str, length: int) -> dict[str, int]:
            size = self._sizes[name]
            length = max(length // size.step * size.step, size.low, 2 * size.step)
            return self._inference.nearest(self._sizes, dims, {name: length})

        long = [name for name in looped if self._sizes[name].declared >= 2 * _LONG_LOOP]
        for name in (name for name in long if dims[name] < _LONG_LOOP):
            dims = resized(name, _LONG_LOOP)
        for most, trips in _LOOP_LIMITS:
            for name in looped:
                while least * math.prod(dims[n] / smaller[n] for n in looped) > most:
                    shorter = resized(
                        name, max(dims[name] // 2, trips if name in long else _SHORT_LOOP)
                    )
                    if shorter[name] >= dims[name]:
                        break
                    dims = shorter
        return dims

    def _with_few_cells(
        self, reduced: dict[str, int], smaller: dict[str, int]
    ) -> tuple[dict[str, int], dict[str, int]]:
        """Shortens the sequences of torch's recurrent operators. Also returns `Plan.longest`."""

        def cells(dims: dict[str, int]) -> int:
            return self._inference.run(values_of(self._sizes, dims)).cells

        def shortened(dims: dict[str, int], name: str, most: int) -> dict[str, int]:
            while cells(dims) > most and dims[name] // 2 >= _SHORT_LOOP:
                shorter = self._inference.nearest(self._sizes, dims, {name: dims[name] // 2})
                if shorter[name] >= dims[name]:
                    break
                dims = shorter
            return dims

        longest = {}
        for name, size in self._sizes.items() if self._declared.cells > _CELLS else ():
            whole = reduced | {name: size.declared}
            if not size.axis and cells(whole) > cells(reduced | {name: smaller[name]}) > 0:
                longest[name] = shortened(whole, name, _MOST_CELLS)[name]
                reduced = shortened(reduced, name, _CELLS)
        return reduced, longest

    def _state(self, path: str, working: str, overwritten: bool, role: Role) -> State:
        tensor = self._declared.state[path]
        is_learnt = isinstance(tensor, nn.Parameter) or path.endswith(_STATISTICS)
        is_codes = is_float8(dtype := dtype_name(tensor.dtype))
        variable = bool(role) or is_codes or (_is_float(tensor) and is_learnt)
        fixed = None if dtype == working else dtype
        return State(path, self._shapes[path], variable, overwritten, fixed, role)

    def _roles(self, trial: Trial) -> dict[int | str, Role]:
        """The codes and scales among the inputs, by position, and the state, by path."""
        tensors = trial.tensors(trial.inputs)
        packed = [key for key, tensor in tensors.items() if quantised.fills_its_words(tensor)]
        if not (packed or any(is_float8(tensor.dtype) for tensor in tensors.values())):
            return {}
        names = {key: self._labels[key] if isinstance(key, int) else key for key in tensors}
        roles: dict[int | str, Role] = {
            key: "scales" for key, name in names.items() if quantised.is_scale(name, tensors[key])
        }

        def with_any_bits(x: torch.Tensor) -> torch.Tensor:
            if not quantised.fills_its_words(x):
                return x.clone()
            return quantised.random_words(torch.randn(x.shape), x.dtype).to(x)

        # Some bits may stand for NaN, or for a place that does not exist.
        with contextlib.suppress(Exception), modules.seeded(0):
            if packed:
                (outputs,) = trial.run(cast=with_any_bits)
                if all(x.double().isfinite().all() for x in filter(_is_float, outputs)):
                    roles |= dict.fromkeys(packed, "codes")
        return roles

    def _dtypes(
        self, trial: Trial, working: str, outputs: list[str | None]
    ) -> tuple[list[str], list[str | None]]:
        """The working dtypes, and each output's. A task that names its dtypes is held to those."""
        given = filter(_is_float, [*self._declared.inputs, *self._declared.state.values()])
        is_generic = all(x.dtype is torch.float32 for x in given) and not self._task.states_types
        found = {working: outputs}
        for dtype in DEFAULT_DTYPES[1:] if is_generic and working == "float32" else ():
            to = getattr(torch, dtype)
            try:
                with fuzzkerns_code(self._device):
                    found[dtype] = trial.output_dtypes(
                        lambda x, to=to: x.to(to) if _is_float(x) else x.clone()  # type: ignore[misc]
                    )
            except Exception:
                if self._device != "cpu":  # A GPU has more half operators.
                    found[dtype] = [dtype if output == working else output for output in outputs]
        stated = [
            "dtype" if [*each] == [*found] else each[0] if len({*each}) == 1 else None
            for each in zip(*found.values(), strict=True)
        ]
        return [*found], stated

    def _workloads(self) -> Iterator[dict[str, int]]:
        """The task's further sizes, where they differ from the declared one only in dims."""
        for workload in self._task.workloads:
            values = dict(workload)
            dims = {name: _length(size, values) for name, size in self._sizes.items()}
            changed = {(at, n) for at, n in workload if n != self._task.literals[at].value}
            if changed and changed == set(values_of(self._sizes, dims)):
                yield dims


def _length(size: Size, values: dict[int, int]) -> int:
    at, declared = next(iter(size.values(size.declared)), (-1, 1))
    return size.declared * values.get(at, declared) // declared


class _Namer:
    """Makes unique identifiers, since inputs, parameters and dims all become keyword arguments."""

    def __init__(self) -> None:
        self.taken = {TRAINING, *keyword.kwlist}

    def __call__(self, wanted: str) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", wanted)
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name


def _working_dtype(declared: DryRun, outputs: list[str | None]) -> str:
    """The half dtype that the task computes in, if any. Kernels may round to that."""
    given = [dtype_name(x.dtype) for x in filter(torch.is_tensor, declared.inputs)]
    state = [str(x.dtype).removeprefix("torch.") for x in declared.state.values()]
    is_quantised = any(is_float8(dtype) or dtype == "int8" for dtype in given + state)
    options = [*given, *state, *outputs * is_quantised]
    wide = (dtype for dtype in given if dtype in ("float32", "float64"))
    return next((str(dtype) for dtype in options if dtype in _HALVES), next(wide, "float32"))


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


def _takes_floats(trial: Trial, working: str) -> bool:
    if all(map(_is_float, filter(torch.is_tensor, tree_leaves(released(trial.inputs))))):
        return False
    floats = modules.as_floats(trial.inputs, getattr(torch, working))
    return trial.accepts(floats) and equal(*trial.run(), *trial.run(inputs=floats))


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()
