"""Declares a module's parameters and buffers as inputs, by building it at a few small sizes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fuzzkern.errors import HarnessError
from fuzzkern.fuzzer import mutate
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.target import Target
from fuzzkern.inputs.function import Defaulted, needs_of
from fuzzkern.inputs.tensor import TensorInput
from fuzzkern.model.case import Case
from fuzzkern.model.dtypes import dtype_name
from fuzzkern.model.names import unknown
from fuzzkern.model.shapes import Dims
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime.call import build_call
from fuzzkern.synth import modules
from fuzzkern.synth.formulas import formula_for
from fuzzkern.synth.target import PARAMETER_RANGE, positive, scaled_by_fan_in

_SAMPLES, _ATTEMPTS = 16, 4000
_MOST_ELEMENTS = 2**22
"""Once the modules built so far hold this many, a few samples have to do."""
_FEWEST_SAMPLES = 5
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(frozen=True)
class Builder:
    """A harness's function that makes a module."""

    make: Callable[..., nn.Module]
    role: str
    names: tuple[str, ...]
    """The dims and inputs that it takes."""

    @classmethod
    def of(cls, make: Any, role: str, domain: Domain) -> Builder:
        if isinstance(make, nn.Module):
            raise HarnessError(f"{role} must be a function that builds the module from its dims")
        known, names = [*domain.dims, *domain.inputs], needs_of(make, role)
        for name in names:
            if name not in known and not isinstance(name, Defaulted):
                raise HarnessError(f"{role} takes an {unknown('dim or input', name, known)}")
            if name in domain.arrays:
                raise HarnessError(f"{role} takes the tensor {name!r}; only forward gets tensors")
        kinds = {parameter.kind for parameter in inspect.signature(make).parameters.values()}
        takes_all = inspect.Parameter.VAR_KEYWORD in kinds and not names
        return cls(
            make, role, tuple(domain.dims if takes_all else (n for n in known if n in names))
        )

    def __call__(self, values: Mapping[str, Any], seed: int = modules.SEED) -> nn.Module:
        with modules.seeded(seed):
            built = self.make(**{name: values[name] for name in self.names})
        if not isinstance(built, nn.Module):
            raise HarnessError(f"{self.role} must return an nn.Module, not {type(built).__name__}")
        return built


@dataclass(frozen=True)
class Sample:
    """The reference at one choice of dims and options."""

    case: Case
    values: dict[str, Any]
    module: nn.Module
    tensors: dict[str, torch.Tensor]


def sample(reference: Builder, target: Target, named: Collection[str]) -> list[Sample]:
    """Builds the reference with varied values of the `named` dims and inputs.

    Raises what its constructor raises, if that happens every time.
    """
    found: dict[str, Sample] = {}
    errors, elements = [], 0
    for case in _cases(target.domain, named):
        try:
            values = dict(case.dims)
            if not values.keys() >= set(named):
                values = {**build_call(target, case, "cpu").arguments, **values}
            values = {name: values[name] for name in named}
            if repr(values) not in found:
                module = reference(values)
                found[repr(values)] = made = Sample(
                    case, values, module, modules.tensors_of(module)
                )
                elements += sum(tensor.numel() for tensor in made.tensors.values())
        except Exception as error:  # Such a case is invalid.
            errors.append(error)
        if len(found) >= (_SAMPLES if elements < _MOST_ELEMENTS else _FEWEST_SAMPLES):
            break
    if not found:
        raise errors[0]
    return [*found.values()]


def _cases(domain: Domain, named: Collection[str]) -> Iterator[Case]:
    """The nominal case, and then small ones. Some sizes are multiples of others, for `where`."""
    rng, nominal, left = random.Random(0), nominal_case(domain), 4 * _SAMPLES
    context, varies_inputs = mutate.Context(domain, rng), not domain.dims.keys() >= set(named)
    yield nominal
    for _ in range(_ATTEMPTS):
        dims: dict[str, int] = {}
        for name in rng.sample([*domain.dims], len(domain.dims)):
            dim, top = domain.dims[name], rng.choice((8, 8, 40, 150)) if name in named else 8
            factor = rng.choice((1, 8, *dims.values()))
            wanted = rng.choice((dim.low + rng.randint(1, top), factor * rng.randint(2, 5)))
            wanted = rng.choice((wanted, wanted, wanted, domain.nominal[name]))
            dims[name] = rng.choice(dim.allowed[:4]) if dim.allowed else dim.nearest(wanted)
        if domain.admits(dims) and domain.elements(dims) <= _MOST_ELEMENTS:
            yield (mutate.fresh(context) if varies_inputs else nominal).with_dims(dims)
            if not (left := left - 1):
                return


def input_name(path: str) -> str:
    """The input that holds a parameter or buffer: `mlp.0.weight` is `mlp_0_weight`."""
    return re.sub(r"\W|^(?=\d)", "_", path)


def updated_buffers(
    first: Sample, reference: Builder, target: Target, forward: Callable[[Any, Any], Any]
) -> set[str]:
    """The buffers that one call in training mode changes. Empty if a CPU cannot make that call."""
    module = reference(first.values).train()
    before = {path: buffer.clone() for path, buffer in module.named_buffers()}
    if before:
        case = replace(first.case, dtype="float32")
        with contextlib.suppress(Exception, Unrunnable), torch.no_grad(), modules.seeded(0):
            forward(module, build_call(target, case, "cpu").bind(lambda _, x: x.values.clone()))
    after = dict(module.named_buffers())
    return {
        path
        for path, old in before.items()
        if path in after and not modules.same_bits(old, after[path])
    }


def shape_of(path: str, samples: list[Sample]) -> tuple[str, ...] | None:
    """The tensor's shape as formulas of the dims, or None if none fit."""
    having = [each for each in samples if path in each.tensors]
    shapes = [each.tensors[path].shape for each in having]
    if len({len(shape) for shape in shapes}) > 1:
        return None
    dims = [{n: size for n, size in each.case.dims.items() if n in each.values} for each in having]
    axes = [
        formula_for([*zip(dims, lengths, strict=True)]) for lengths in zip(*shapes, strict=True)
    ]
    return None if None in axes else tuple(map(str, axes))


def state_input(
    path: str, shape: tuple[str, ...], at: Sample, reference: Builder, varies: bool, dtype: Any
) -> TensorInput:
    """The declaration of one tensor. Unless it `varies`, it holds what the constructor gives it."""
    tensor = at.tensors[path]
    floating = tensor.is_floating_point()
    stated = dtype if floating else tensor.dtype
    name = None if stated is None else dtype_name(stated)
    spec = TensorInput(shape, name, contiguous=True, parameter=True)
    if varies and floating:
        is_variance = not isinstance(tensor, nn.Parameter) and bool((tensor > 0).all())
        transform = positive if is_variance else scaled_by_fan_in
        return replace(spec, range=PARAMETER_RANGE, transform=transform)
    if path.endswith("num_batches_tracked"):
        return replace(spec, range=(0, 1000))
    initial = functools.partial(_initial, reference, at.values, path)
    return replace(spec, range=(0, 0), derive=initial)


def _initial(
    reference: Builder, values: Any, path: str, like: torch.Tensor, dims: Dims, seed: int
) -> torch.Tensor:
    return modules.tensors_of(reference({**values, **dims}))[path].detach().to(like.device)
