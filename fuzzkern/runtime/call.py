"""A call: concrete arguments for kernel and reference, built from a case or from tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from fuzzkern.harness.loading import describe
from fuzzkern.harness.target import Target
from fuzzkern.inputs import build, dead
from fuzzkern.inputs.array import ArrayInput
from fuzzkern.inputs.base import BuildContext, HarnessFunctionRaised, InputType, Operand, item_name
from fuzzkern.inputs.tensor import TensorInput
from fuzzkern.model.case import Case, Recipe, Values
from fuzzkern.model.dtypes import dtype_name, is_float8
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime.memory import bits

UpstreamSource = Callable[[int, tuple[int, ...], torch.dtype], Operand | None]
_MANY_INPUTS = 32
"""With so many, as a deep model has, building the parameters is much of a case's time."""
_parameters: dict[str, tuple[tuple[Any, ...], Operand]] = {}


@dataclass(frozen=True)
class Call:
    arguments: Mapping[str, Any]
    """An Operand for each tensor, also inside a list. A tensor passed twice is one object."""
    dtype: str
    device: str
    grad: tuple[str, ...]
    """Names as `operands` gives them, so each item of a list has its own."""
    upstream: UpstreamSource
    """Gives an output's gradient from that output's position, shape and dtype."""
    config: int = 0
    seed: int = 0
    delay: int = field(default=0, kw_only=True)
    _made: dict[int, Operand | None] = field(default_factory=dict)
    _had_float8: bool = False
    live_results: dict[str, torch.Tensor] = field(default_factory=dict)
    """By place, for in-place inputs with dead elements: true where the result is judged. The first
    run of the reference fills it."""

    def operands(self) -> Iterator[tuple[str, Operand]]:
        """Each distinct tensor, under its first name. A list's items are `name[0]` and so on."""
        return iter(self._operands)

    @cached_property
    def _operands(self) -> list[tuple[str, Operand]]:
        names: dict[Operand, str] = {}
        for name, argument in self.arguments.items():
            for label, operand in operands_in(name, argument):
                names.setdefault(operand, label)
        return [(label, operand) for operand, label in names.items()]

    def bind(self, make: Callable[[str, Operand], Any]) -> dict[str, Any]:
        """Keyword arguments, with each distinct operand turned into a tensor by `make`."""
        made = {operand: make(name, operand) for name, operand in self.operands()}
        return {name: _bound(argument, made) for name, argument in self.arguments.items()}

    @cached_property
    def logical(self) -> Call:
        """The call as the reference gets it: no garbage, and dequantised where it takes no scales.

        Whatever runs the reference, or asks what values the inputs hold, has to use this.
        """
        if all(operand.logical is None for _, operand in self.operands()):
            return self
        arguments = self.bind(lambda _, operand: operand.logical or operand)
        return replace(self, arguments=arguments, _had_float8=self.has_float8)

    def gradient(self, position: int, shape: Sequence[int], dtype: torch.dtype) -> Operand | None:
        if position not in self._made:
            self._made[position] = self.upstream(position, tuple(shape), dtype)
        return self._made[position]

    @property
    def gradients(self) -> dict[int, Operand]:
        """The upstream gradients that have been asked for so far."""
        return {position: made for position, made in self._made.items() if made is not None}

    @property
    def has_float8(self) -> bool:
        """Whether the kernel gets a float8 tensor."""
        return self._had_float8 or any(is_float8(x.values.dtype) for _, x in self.operands())

    def mapped(self, change: Callable[[str, torch.Tensor], torch.Tensor]) -> Call:
        """The same call with other values in its floating inputs.

        Dead elements stay as they are, and so do codes that the reference gets dequantised.
        """

        def changed(name: str, operand: Operand) -> Operand:
            if not operand.values.is_floating_point() or operand.is_dequantised:
                return operand
            values = change(name, operand.values)
            if operand.dead is None:
                return replace(operand, values=values)
            values = dead.where(operand.dead, operand.values, values)
            return dead.with_mask(replace(operand, values=values), operand.dead)

        return replace(self, arguments=self.bind(changed))


def _bound(argument: Any, made: Mapping[Operand, Any]) -> Any:
    """As a recursive closure this would be in a cycle, and keep the tensors alive."""
    if type(argument) in (list, tuple):  # A copy, as the callee may change a list.
        return type(argument)(_bound(item, made) for item in argument)
    return made[argument] if isinstance(argument, Operand) else argument


def operands_in(name: str, argument: Any) -> Iterator[tuple[str, Operand]]:
    """The tensors of one argument, with their names."""
    if isinstance(argument, Operand):
        yield name, argument
    elif type(argument) in (list, tuple):
        for position, item in enumerate(argument):
            yield from operands_in(item_name(name, position), item)


def build_call(target: Target, case: Case, device: str) -> Call:
    """Builds the case's arguments. Raises Unrunnable if a harness's function refuses them."""
    domain, recipes = target.domain, case.input_recipes()
    arguments: dict[str, Any] = {}
    built: dict[str, Any] = {}
    keeps = len(domain.inputs) >= _MANY_INPUTS
    for name in _parameters.keys() - (domain.inputs.keys() if keeps else set()):
        del _parameters[name]
    for name, spec in domain.build_order:
        if name in case.same:
            arguments[name], built[name] = arguments[case.same[name]], built[case.same[name]]
        elif spec.optional and recipes[name] is None:
            arguments[name] = built[name] = None
        else:
            inplace = name in target.inplace
            context = BuildContext(name, case, device, inplace, built, domain.admits)
            build_one = _kept_parameter if keeps and _is_plain_parameter(spec) else _built
            argument = build_one(spec, recipes.get(name), context)
            arguments[name], built[name] = interpreted(spec, argument, context, add_garbage=True)

    def upstream(position: int, shape: tuple[int, ...], dtype: torch.dtype) -> Operand | None:
        recipe = case.upstream[position % len(case.upstream)]
        seed = case.seed_for(f"upstream.{position}")
        if recipe is None:
            return None
        return built_by(
            build.tensor, recipe, domain.upstream, dtype_name(dtype), shape, seed, device
        )

    ordered = {name: arguments[name] for name in domain.inputs}
    grad = tuple(n for n in case.grad if ordered[n] is not None and n not in case.same)
    # For a tensor passed twice autograd adds two gradients, and torch cannot add float8.
    twice = case.same.values()
    grad = tuple(n for n in grad if not (n in twice and is_float8(ordered[n].values.dtype)))
    grad = tuple(label for name in grad for label, _ in operands_in(name, ordered[name]))
    settings = case.config, case.seed
    return Call(ordered, case.dtype, device, grad, upstream, *settings, delay=case.delay)


def _built(spec: InputType, recipe: Any, context: BuildContext) -> Any:
    return built_by(spec.build, recipe, context)


def _is_plain_parameter(spec: InputType) -> bool:
    return type(spec) is TensorInput and spec.parameter and not (spec.derive or spec.strides_of)


def _kept_parameter(spec: Any, recipe: Any, context: BuildContext) -> Operand:
    """Builds it unless the last case had the same, as most of an audit's cases do."""
    case, name = context.case, context.name
    key = spec, recipe, case.dtype, spec.shape_at(case.dims), case.seed_for(name), context.device
    if name not in _parameters or _parameters[name][0] != key:
        _parameters.pop(name, None)
        _parameters[name] = key, _built(spec, recipe, context)
    return _parameters[name][1]


def interpreted(
    spec: InputType, argument: Any, context: BuildContext, add_garbage: bool
) -> tuple[Any, Any]:
    """The argument with its `dead` and `logical`, and the same as other inputs are to see it."""
    if not isinstance(argument, Operand):
        return argument, argument
    seen = argument
    if isinstance(spec, ArrayInput) and spec.has_dead:
        mask = built_by(dead.mask, spec, argument.values.shape, context)
        if add_garbage:
            argument = built_by(dead.with_garbage, argument, mask, spec, context)
        argument = dead.with_mask(argument, mask)
        seen = argument.logical
    return spec.interpreted(argument, context), seen


def redrawn(operand: Operand, spec: ArrayInput, seed: int) -> torch.Tensor | None:
    """Other values that the spec's transform makes, if they fit the operand's strides."""
    values, shape, last = operand.values, tuple(operand.values.shape), len(operand.strides) - 1
    broadcast = tuple(last - at for at, stride in enumerate(operand.strides) if not stride)
    recipe, dtype = Recipe(values=Values(tied=broadcast)), dtype_name(values.dtype)
    try:
        drawn = built_by(build.tensor, recipe, spec, dtype, shape, seed, str(values.device)).values
    except Unrunnable:  # The transform refuses these values.
        return None
    first = drawn[tuple(slice(None if stride else 1) for stride in operand.strides)]
    return drawn if torch.equal(bits(first).expand(drawn.shape), bits(drawn)) else None


def built_by(builder: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `builder`. A failure of the harness's function becomes Unrunnable, with its line."""
    try:
        return builder(*arguments)
    except HarnessFunctionRaised as raised:
        error = raised.__cause__ or raised
        raise Unrunnable(f"{describe(error, raised)} (in a {raised})") from error
