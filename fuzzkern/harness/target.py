"""The `target` decorator: checks a harness's declaration and holds it."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.harness import checks
from fuzzkern.harness.calling import Caller, declared
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.nominal_dims import with_nominal
from fuzzkern.harness.properties import Property, properties_of
from fuzzkern.harness.steps import Steps, steps_of
from fuzzkern.harness.where import constrained
from fuzzkern.inputs.base import InputType, input_name, link
from fuzzkern.inputs.size import SizeInput
from fuzzkern.inputs.tensor import TensorInput
from fuzzkern.model.dtypes import DEFAULT_DTYPES, dtype_name

Function = Callable[..., Any]
_MODEST_GRADIENT = 1e3
"""Bounds the upstream gradient when every input is bounded: beyond common loss scaling."""


@dataclass(eq=False)
class Target:
    """A kernel with its contract. Calling it calls the decorated function.

    `kernel`, `reference`, `witness` and `fast_reference` each take all of `inputs` by keyword.
    They pass on those that the harness's function names, and make every step of `steps`.
    """

    name: str
    kernel: Function
    reference: Function
    domain: Domain
    precision: Mapping[str, str]
    """Working dtype to the precision declared for it."""
    witness: Function | None
    fast_reference: Function | None
    inplace: frozenset[str]
    rejects: tuple[type[BaseException], ...]
    waive: Mapping[str, str]
    out_dtype: str | tuple[str | None, ...] | None
    file: str
    line: int
    native: Function | None = None
    """What torch itself gives, in the case's own dtypes. An error that it makes too is excused."""
    ensures: tuple[Property, ...] = ()
    steps: Steps | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return declared(self.kernel)(*args, **kwargs)

    @property
    def has_reference(self) -> bool:
        return self.reference is not _no_reference

    @property
    def inputs(self) -> Mapping[str, InputType]:
        return self.domain.inputs

    @property
    def grad(self) -> tuple[str, ...]:
        return self.domain.grad

    def may_overwrite(self, name: str) -> bool:
        """Whether `inplace` covers this input, or this upstream gradient ("upstream.0")."""
        name = input_name(name)
        return name in self.inplace or name.partition(".")[0] in self.inplace


def target(
    *,
    reference: Function | None,
    inputs: Mapping[str, InputType],
    dims: Mapping[str, tuple[int, int] | Sequence[int] | int] | None = None,
    dtypes: Iterable[object] = DEFAULT_DTYPES,
    grad: Iterable[str] = (),
    where: Callable[..., bool] | None = None,
    precision: object = None,
    witness: Function | None = None,
    inplace: Iterable[str] = (),
    rejects: type[BaseException] | Iterable[type[BaseException]] = (),
    waive: Mapping[str, str] | None = None,
    name: str | None = None,
    nominal: Mapping[str, Any] | None = None,
    out_dtype: object = None,
    upstream: TensorInput | None = None,
    fast_reference: Function | None = None,
    ensures: Function | Iterable[Function] | None = None,
    steps: str | None = None,
    carry: Mapping[str, int | str | tuple[int | str, ...]] | None = None,
) -> Callable[[Function], Target]:
    """Declares the decorated function a fuzzing target. docs/harness.md explains each argument."""
    caller = inspect.stack(0)[1]
    sizes = {key: checks.dim(key, values) for key, values in (dims or {}).items()}
    checks.inputs(inputs, sizes)
    inputs = link(inputs, sizes, reference, witness, fast_reference)
    checks.inputs(inputs, sizes)  # Linking adds to their needs.
    if reference is None and (witness or fast_reference):
        raise HarnessError("witness and fast_reference stand in for a reference, but it is None")
    if upstream is not None and not isinstance(upstream, TensorInput):
        raise HarnessError(f"upstream must be fk.gradient(...), not {upstream!r}")
    working = tuple(dict.fromkeys(map(dtype_name, checks.listed(dtypes))))
    if not working:
        raise HarnessError("dtypes is empty")
    for key, spec in inputs.items():
        spec.check(key, working)
    overwritten = checks.inplace(inplace, inputs)
    domain = Domain(
        dims=sizes,
        dtypes=working,
        inputs=dict(inputs),
        grad=checks.grad(grad, inputs),
        upstream=TensorInput(()),
        nominal={},
    )
    domain = with_nominal(constrained(domain, where), nominal or {})
    upstream, shareable = upstream or _default_upstream(domain), _shareable(domain, overwritten)
    domain = replace(domain, upstream=upstream, shareable=shareable)
    stepping = steps_of(steps, carry, domain, overwritten)
    properties = properties_of(ensures, domain, overwritten)
    domain = _with_dims_as_inputs(domain, properties, stepping)
    domain = replace(domain, has_reference=reference is not None, has_ensures=bool(properties))
    given = {"reference": reference, "witness": witness, "fast_reference": fast_reference}
    references = {
        role: Caller(role, function, inputs, stepping)
        for role, function in given.items()
        if function is not None
    }

    def declare(kernel: Function) -> Target:
        called = Caller("the kernel", kernel, inputs, stepping)
        _check_used(domain, [called, *references.values()], properties, stepping)
        functions = {role: each.simplest(domain.inputs) for role, each in references.items()}
        made = Target(
            name=checks.name(name or getattr(kernel, "__name__", None)),
            kernel=called.simplest(domain.inputs),
            reference=functions.get("reference", _no_reference),
            domain=domain,
            precision=checks.precision(precision, working),
            witness=functions.get("witness"),
            fast_reference=functions.get("fast_reference"),
            inplace=overwritten,
            rejects=checks.rejects(rejects),
            waive=checks.waivers(waive or {}),
            out_dtype=checks.out_dtype(out_dtype),
            file=caller.filename,
            line=caller.lineno,
            ensures=properties,
            steps=stepping,
        )
        functools.update_wrapper(made, kernel, updated=())
        return made

    return declare


def _no_reference(**inputs: Any) -> Any:
    raise HarnessError("this target has reference=None")


def _with_dims_as_inputs(
    domain: Domain, properties: Iterable[Property], steps: Steps | None
) -> Domain:
    """Makes inputs of the dims that `ensures` and `steps` use, so that a call holds them."""
    if steps and steps.dim in domain.inputs:
        raise HarnessError(f"steps names {steps.dim!r}, which is both a dim and an input")
    used = {name for each in properties for name in each.parameters} | {steps and steps.dim}
    sizes = {dim: SizeInput(dim) for dim in domain.dims if dim in used - domain.inputs.keys()}
    return replace(domain, inputs={**domain.inputs, **sizes})


def _check_used(
    domain: Domain, callers: Iterable[Caller], properties: Iterable[Property], steps: Steps | None
) -> None:
    used = {name for caller in callers for name in caller.names}
    used.update(*domain.needs.values(), *(each.parameters for each in properties))
    for name in domain.inputs:
        if name not in used and not (steps and name == steps.dim):
            raise HarnessError(
                f"nothing uses the input {name!r}: it is no parameter of the kernel, the reference"
                " or any other function of the declaration"
            )


def _default_upstream(domain: Domain) -> TensorInput:
    """The upstream gradient is bounded, or finite, if every floating input is."""
    floats = [spec for spec in domain.all_arrays.values() if spec.floating]
    if all(spec.range for spec in floats):
        return TensorInput((), range=(-_MODEST_GRADIENT, _MODEST_GRADIENT))
    return TensorInput((), finite=all(spec.finite or spec.range for spec in floats))


def _shareable(domain: Domain, inplace: frozenset[str]) -> tuple[tuple[str, str], ...]:
    """The pairs of inputs that are declared alike, so that one tensor can be passed for both."""
    arrays, grad = domain.arrays, domain.grad
    names = [n for n, spec in arrays.items() if spec.numeric and not spec.parameter]
    pairs = itertools.combinations([name for name in names if name not in inplace], 2)
    return tuple((a, b) for a, b in pairs if arrays[a] == arrays[b] and (a in grad) == (b in grad))
