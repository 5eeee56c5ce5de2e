"""Makes a target of a reference, a candidate and their plan. Generated harnesses call this."""

from __future__ import annotations

import dataclasses
import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fuzzkern.backends import triton
from fuzzkern.backends.triton.current import current_trace, flush
from fuzzkern.errors import HarnessError
from fuzzkern.harness.domain import Dims
from fuzzkern.harness.loading import describe
from fuzzkern.harness.target import Target, target
from fuzzkern.inputs.declarations import Input, SizeInput, TensorInput, choice
from fuzzkern.model import layouts
from fuzzkern.model.blame import OwnFailure
from fuzzkern.model.case import Layout
from fuzzkern.model.dtypes import is_narrow
from fuzzkern.model.trace import Breach, Unrunnable
from fuzzkern.oracle.gates import is_out_of_memory
from fuzzkern.synth import draws
from fuzzkern.synth.blame import audits_code
from fuzzkern.synth.candidate import Caller, Candidate, asks_for_a_gpu
from fuzzkern.synth.plan import Argument, Plan, Size
from fuzzkern.synth.reference import TRAINING, Given, Reference
from fuzzkern.synth.task import Task

_PARAMETER_RANGE = (-8.0, 8.0)
_ACCIDENTS = (NameError, AttributeError, IndexError, ZeroDivisionError)
"""Unless a `raise` statement made them, these are crashes and not refusals."""


class Refusal(Exception):
    """The candidate raised outside the declared task."""

    def __repr__(self) -> str:
        return str(self)


def audited(
    name: str, reference: str, candidate: str, harness: str, plan: dict[str, Any]
) -> Target:
    task, planned = Task(Path(reference)), Plan.from_json(plan)
    now = {(at, own.value) for at, own in enumerate(task.literals)}
    for size in planned.sizes.values():
        if not now.issuperset(size.values(size.declared)):
            raise HarnessError(f"the sizes in {reference} have changed; audit the pair again")
    load = functools.partial(Candidate, Path(candidate), Path(harness).with_name("builds"))
    return pair_target(name, Reference(task, planned), functools.cache(load), harness)


def pair_target(
    name: str, reference: Reference, load: Callable[[], Candidate], file: str
) -> Target:
    plan, caller = reference.plan, Caller(reference)
    model_class = load().model_class if plan.importable else None
    working = [n for n, own in plan.arguments.items() if own.shape is not None and not own.dtype]

    def kernel(**given: Any) -> list[Any]:
        """A generated kernel, under audit."""
        _ = model_class  # The search follows this name to the candidate's code and constants.
        dtype = next((given[name].dtype for name in (*working, *plan.state)), torch.float32)
        try:
            with audits_code(str(reference.device(given))):
                return caller.call(load(), given, dtype)
        except OwnFailure:
            load().check_patches()  # Unless the candidate broke what the audit calls.
            raise
        except Exception as error:
            if reference.device(given).type == "cpu" and asks_for_a_gpu(error):
                raise Unrunnable(f"the candidate needs a GPU: {describe(error, name)}") from None
            if _is_refusal(error) and not _is_declared(plan, given, dtype):
                raise Refusal(describe(triton.explain(error), "ModelNew")) from None
            raise

    declare = target(
        name=name,
        reference=lambda **given: reference.run(given, wide=True),
        inputs=_inputs(reference),
        dims={name: _allowed(size, plan.reduced[name]) for name, size in plan.sizes.items()},
        nominal=plan.reduced,
        dtypes=plan.dtypes,
        out_dtype=tuple(plan.outputs),
        # torch itself rounds each intermediate of a half-precision model.
        precision={own: "dtype" if is_narrow(own) else plan.precision for own in plan.dtypes},
        inplace=[name for name, own in plan.arguments.items() if own.overwritten],
        rejects=Refusal,
    )
    native = lambda **given: reference.run(given, wide=False)  # noqa: E731
    return dataclasses.replace(declare(kernel), file=file, line=1, native=native)


def _allowed(size: Size, reduced: int) -> tuple[int, int] | list[int]:
    high = max(4 * size.declared, 1024)
    if size.step == 1:
        return size.low, high
    multiples = {*range(size.low, high + 1, size.step)[:64]}
    multiples |= {n * size.step << k for n in (1, 3) for k in range(high.bit_length())}
    multiples |= {-(-size.declared // (size.step << k)) * size.step for k in range(24)}
    return sorted({n for n in multiples if size.low <= n <= high} | {reduced, 2 * size.declared})


def _inputs(reference: Reference) -> dict[str, Input]:
    plan = reference.plan
    inputs = {name: _argument(reference, own) for name, own in plan.arguments.items()}
    for name, state in plan.state.items():
        spec = TensorInput(tuple(state.shape), contiguous=True, parameter=True)
        if name in plan.links and plan.links[name].varied:
            tamed = _variance if state.path.endswith("running_var") else _weights
            inputs[name] = dataclasses.replace(spec, range=_PARAMETER_RANGE, transform=tamed)
        else:
            initial = functools.partial(_initial, reference, state.path)
            inputs[name] = dataclasses.replace(spec, range=(0, 0), derive=initial)
    if len(plan.training) > 1:
        inputs[TRAINING] = choice(*plan.training)
    return inputs | {name: SizeInput(name) for name in plan.sizes}


def _argument(reference: Reference, own: Argument) -> Input:
    if own.shape is None:
        number = reference.task.dry_run(()).inputs[own.position]
        return choice(*dict.fromkeys((number, number / 2, number * 3)))
    if not own.derived:
        return TensorInput(tuple(own.shape), own.dtype)

    def derive(values: torch.Tensor, dims: Dims, seed: int) -> torch.Tensor:
        with audits_code(str(values.device)):
            sizes = reference.sizes(dims)
            return draws.derive(reference.task, sizes, own.position, own.draw, values, seed)

    return TensorInput(tuple(own.shape), own.dtype, finite=True, derive=derive)


def _initial(reference: Reference, path: str, like: torch.Tensor, dims: Dims, _: int) -> Any:
    with audits_code(str(like.device)):
        return reference.initial(path, dims).to(like.device)


def _weights(values: torch.Tensor) -> torch.Tensor:
    """Scaled by a power of two near 1 / sqrt(fan-in), so that activations do not saturate."""
    return values * 2.0 ** -(values.shape[1:].numel().bit_length() // 2)


def _variance(values: torch.Tensor) -> torch.Tensor:
    return values.abs() + 0.125


def _is_refusal(error: Exception) -> bool:
    flush(trace := current_trace())
    cause = triton.explain(error)
    if isinstance(cause, Breach | HarnessError) or not isinstance(cause, Exception):
        return False
    if trace.bad_access or is_out_of_memory(cause):
        return False
    lines = [frame.line or "" for frame in traceback.extract_tb(cause.__traceback__)]
    return not isinstance(cause, _ACCIDENTS) or (bool(lines) and lines[-1].startswith("raise "))


def _is_declared(plan: Plan, given: Given, dtype: torch.dtype) -> bool:
    if dtype is not getattr(torch, plan.dtypes[0]):
        return False
    for name, own in plan.arguments.items():
        if torch.is_tensor(tensor := given[name]):
            strides = layouts.strides(Layout(order=tuple(own.order)), tensor.shape)
            if tensor.storage_offset() or tensor.stride() != strides:
                return False
    return all(given[name] == size for name, size in plan.declared.items())
