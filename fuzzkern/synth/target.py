"""Declares a `Target` whose dims, inputs and reference all come from an `nn.Module`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from fuzzkern.harness.target import Function, Target, target
from fuzzkern.inputs.base import InputType
from fuzzkern.inputs.choice import choice
from fuzzkern.inputs.size import SizeInput
from fuzzkern.inputs.tensor import TensorInput
from fuzzkern.model.dtypes import is_narrow
from fuzzkern.model.shapes import Dims
from fuzzkern.synth import draws
from fuzzkern.synth.blame import fuzzkerns_code
from fuzzkern.synth.plan import Argument, Size
from fuzzkern.synth.reference import TRAINING, Reference

PARAMETER_RANGE = (-8.0, 8.0)


def module_target(
    name: str, reference: Reference, kernel: Function, rejects: type[Exception], file: str
) -> Target:
    """`kernel` is called with each argument of `forward`, parameter and dim, by its plan's name."""
    plan = reference.plan
    declare = target(
        name=name,
        reference=lambda **given: reference.run(given, wide=True),
        inputs=_inputs(reference),
        dims={name: _allowed(size, plan.reduced[name]) for name, size in plan.sizes.items()},
        nominal=plan.reduced,
        dtypes=plan.dtypes,
        out_dtype=tuple(plan.outputs),
        # torch itself rounds each intermediate of a half-precision model.
        precision={dtype: "dtype" if is_narrow(dtype) else plan.precision for dtype in plan.dtypes},
        inplace=[name for name, arg in plan.arguments.items() if arg.overwritten],
        rejects=rejects,
    )
    native = lambda **given: reference.run(given, wide=False)  # noqa: E731
    return dataclasses.replace(declare(kernel), file=file, line=1, native=native)


def _allowed(size: Size, reduced: int) -> tuple[int, int] | list[int]:
    """The values that a dim may take: a range, or a list if it has to be a multiple."""
    high = max(4 * size.declared, 1024)
    if size.step == 1:
        return size.low, high
    multiples = {*range(size.low, high + 1, size.step)[:64]}
    multiples |= {n * size.step << k for n in (1, 3) for k in range(high.bit_length())}
    multiples |= {-(-size.declared // (size.step << k)) * size.step for k in range(24)}
    return sorted({n for n in multiples if size.low <= n <= high} | {reduced, 2 * size.declared})


def _inputs(reference: Reference) -> dict[str, InputType]:
    plan = reference.plan
    inputs = {name: _argument(reference, argument) for name, argument in plan.arguments.items()}
    for name, state in plan.state.items():
        spec = TensorInput(tuple(state.shape), contiguous=True, parameter=True)
        if name in plan.links and plan.links[name].varied:
            transform = positive if state.path.endswith("running_var") else scaled_by_fan_in
            inputs[name] = dataclasses.replace(spec, range=PARAMETER_RANGE, transform=transform)
        else:
            initial = functools.partial(_initial, reference, state.path)
            inputs[name] = dataclasses.replace(spec, range=(0, 0), derive=initial)
    if len(plan.training) > 1:
        inputs[TRAINING] = choice(*plan.training)
    return inputs | {name: SizeInput(name) for name in plan.sizes}


def _argument(reference: Reference, argument: Argument) -> InputType:
    if argument.shape is None:
        number = reference.task.dry_run(()).inputs[argument.position]
        return choice(*dict.fromkeys((number, number / 2, number * 3)))
    if not argument.derived:
        return TensorInput(tuple(argument.shape), argument.dtype)

    def derive(values: torch.Tensor, dims: Dims, seed: int) -> torch.Tensor:
        with fuzzkerns_code(str(values.device)):
            return draws.derive(reference.task, reference.sizes(dims), argument, values, seed)

    return TensorInput(tuple(argument.shape), argument.dtype, finite=True, derive=derive)


def _initial(reference: Reference, path: str, like: torch.Tensor, dims: Dims, _: int) -> Any:
    with fuzzkerns_code(str(like.device)):
        return reference.initial(path, dims).to(like.device)


def scaled_by_fan_in(values: torch.Tensor) -> torch.Tensor:
    """Scales by a power of two near 1 / sqrt(fan-in), so that activations do not saturate."""
    return values * 2.0 ** -(values.shape[1:].numel().bit_length() // 2)


def positive(values: torch.Tensor) -> torch.Tensor:
    return values.abs() + 0.125
