"""Adds to a plan what the inputs' values show: their scales, and which are lengths, offsets,
indices or masks. The inference is that of `fk.compare`, given calls at several sizes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fuzzkern.audit import cases
from fuzzkern.errors import HarnessError
from fuzzkern.infer.declaration import Input
from fuzzkern.infer.examples import Examples
from fuzzkern.infer.floats import float_input
from fuzzkern.infer.observed import Observation, Seen, observe
from fuzzkern.infer.sizes import Size
from fuzzkern.model.dtypes import FLOATS, dtype_name, is_float8
from fuzzkern.model.shapes import Dims, evaluate
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.modes import Mode
from fuzzkern.synth import draws, integer_lists, modules
from fuzzkern.synth.dims import Inference, values_of, with_free_axes
from fuzzkern.synth.plan import Argument, Plan, holds
from fuzzkern.synth.reference import Reference
from fuzzkern.synth.skew import SKEWED_SEEDS
from fuzzkern.synth.survey import survey
from fuzzkern.synth.target import module_target
from fuzzkern.synth.task import Task
from fuzzkern.synth.trial import Trial

Declared = dict[str, dict[str, Input]]
_SIGN_TESTS = {("ge", 0), ("lt", 0), ("gt", -1), ("le", -1), ("eq", -1), ("ne", -1)}
_QUOTIENT = re.compile(r"([^\W\d]\w*)//(\w+)")
_GROWTH = 8
"""Each dim is this much larger in one call, so that values show which dim bounds them."""


def surveyed(task: Task, device: str, memory: int, tick: Callable[[], None]) -> Plan:
    """As `survey`, with the inputs' scales and structure."""
    if task.dry_run(()).inputs:  # Or else the survey raises the task's error.
        task.hold_lists(integer_lists.positions(task.input_names, task.template(())))
    for frees_axes in (task.real_floats is not None, False):
        plan = _with_scales(task, survey(task, device, memory, tick, frees_axes))
        if any(argument.derived for argument in plan.arguments.values()):
            plan = _Samples(task, plan, tick).structured()
        if plan.structure or not plan.has_free_axes:
            break
    return _with_stated_numbers(task, _with_skew(task, plan, tick))


def _with_stated_numbers(task: Task, plan: Plan) -> Plan:
    arguments, names = dict(plan.arguments), {a.position: n for n, a in plan.arguments.items()}
    for at, numbers in task.stated_numbers.items():
        if numbers[1:] and (name := names.get(at, task.labels()[at])) not in plan.structure:
            if name.isidentifier() and name not in plan.sizes:
                arguments[name] = Argument(at, numbers=[*numbers])
    return replace(plan, arguments=arguments)


def _with_skew(task: Task, plan: Plan, tick: Callable[[], None]) -> Plan:
    """Lets the seed skew the random integers that have no declaration. A Python int that follows
    from them, such as the largest count, then has to come from the same call."""
    if all(plan.arguments[name].constant for name in plan.undeclared_integers):
        return plan
    sizes, calls = values_of(plan.sizes, plan.reduced), []
    for seed in (0, *SKEWED_SEEDS):
        tick()
        try:
            calls.append(draws.drawn(task, sizes, seed, True))
        except Exception:  # It may assert that no expert is idle.
            return plan
    if len({tuple(getattr(leaf, "shape", None) for leaf in call) for call in calls}) > 1:
        return plan
    taken = {*plan.arguments, *plan.state, *plan.sizes}
    numbers = {
        name: Argument(at, [], "int64", derived=True, is_number=True)
        for at, (name, *values) in enumerate(zip(task.labels(), *calls, strict=False))
        if type(values[0]) is int and len({*values}) > 1
        if name in task.input_names and name not in taken
    }
    return replace(plan, arguments=plan.arguments | numbers, skews=True)


def _with_scales(task: Task, plan: Plan) -> Plan:
    """Values ten times as large as the task's can make a recurrence overflow."""
    origins, leaves, arguments = draws.trace_inputs(task)[1], None, dict(plan.arguments)
    for name, argument in plan.arguments.items():
        if argument.shape is None or (argument.dtype or "float32") not in FLOATS:
            continue
        are_codes = is_float8(argument.dtype)
        is_scaled = origins[argument.position].scaled and argument.pattern == "normal"
        if argument.derived or are_codes or is_scaled:
            leaves = leaves or _drawn(task, plan, plan.reduced, 0)
            seen = observe({name: leaves[argument.position]}, grad=False).tensors[name]
            if argument.derived:
                arguments[name] = replace(argument, special=[*seen.special])
            elif seen.deviation:
                spread = float_input([replace(seen, traits=frozenset())], (), is_parameter=False)
                arguments[name] = replace(argument, scale=spread.scale, shift=spread.shift)
    return replace(plan, arguments=arguments)


def _drawn(task: Task, plan: Plan, dims: Dims, seed: int) -> list[Any]:
    with modules.seeded(seed):
        return tree_leaves(task.inputs(values_of(plan.sizes, dims), "cpu"))


class _SignTests(Mode):
    """Notices a comparison that tells -1 from every index, made on a tensor that is all -1."""

    met_a_negative = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) == 2 and type(args[1]) is int and (func._opname, args[1]) in _SIGN_TESTS:
            self.met_a_negative |= not args[0].is_floating_point() and bool((args[0] == -1).all())
        return func(*args, **(kwargs or {}))


class _Samples:
    """Calls of `get_inputs` at small sizes, of which the reference can run the first."""

    def __init__(self, task: Task, plan: Plan, tick: Callable[[], None]) -> None:
        self._task, self._plan, self._tick = task, plan, tick
        self._inference = Inference(task, tick)
        self._positions = {name: argument.position for name, argument in plan.arguments.items()}
        for at, (label, given) in enumerate(
            zip(task.labels(), task.dry_run(()).inputs, strict=True)
        ):
            if type(given) is int and label.isidentifier() and label not in plan.sizes:
                self._positions[label] = at

    def structured(self) -> Plan:
        plan = self._plan
        masks = self._float_masks()
        if not masks and all((a.dtype or "float32") in FLOATS for a in plan.arguments.values()):
            return plan
        examples = self._examples(masks)
        declared, where = examples.structure(masks)
        declared = self._safe_to_vary(declared, examples.calls[0])
        numbers = {n: Argument(self._positions[n]) for n in declared.keys() - plan.arguments.keys()}
        structured = replace(
            plan,
            arguments=plan.arguments | numbers,
            structure={
                name: str(spec) for each in declared.values() for name, spec in each.items()
            },
            where=[pair for pair in where if declared and holds([pair], plan.declared)],
        )
        return structured if declared and self._is_accepted(structured) else plan

    def _float_masks(self) -> list[str]:
        derived = [n for n, a in self._plan.arguments.items() if a.derived]
        leaves = _drawn(self._task, self._plan, self._plan.smaller, 0) if derived else []
        tensors = ((name, leaves[self._positions[name]]) for name in derived)
        return [n for n, x in tensors if x.is_floating_point() and len(x.float().unique()) <= 2]

    def _examples(self, masks: list[str]) -> Examples:
        task, plan, calls, sizes = self._task, self._plan, [], []
        first, *others = self._sizes()
        try:
            self._trial = Trial(task, values_of(plan.sizes, first), "cpu", self._tick)
            self._trial.run()
        except Exception:  # A dry run cannot show every size that the reference refuses.
            first, others = plan.smaller, [first, *others]
            self._trial = Trial(task, values_of(plan.sizes, first), "cpu", self._tick)
        self._first = first
        for seed, dims in enumerate([first, *others]):
            self._tick()
            leaves = _drawn(task, plan, dims, seed) if seed else tree_leaves(self._trial.inputs)
            calls.append(self._observed(leaves, masks))
            sizes.append(with_free_axes(plan.sizes, dims, leaves))
        shapes = {
            n: a.shape for n, a in (plan.arguments | plan.state).items() if a.shape is not None
        }
        varying = {at for size in plan.sizes.values() for at in size.literals}
        constants = {each.value for at, each in enumerate(task.literals) if at not in varying}
        caps = dict(self._caps(calls, sizes))
        return Examples(
            calls, sizes, shapes, plan.dtypes[0], constants, caps, self._takes, self._is_padded
        )

    def _sizes(self) -> Iterator[dict[str, int]]:
        """Small sizes that all differ, then each dim larger in turn, then the reduced ones."""
        plan, distinct = self._plan, dict[str, int]()
        sizes = {name: size for name, size in plan.sizes.items() if not size.axis}
        for name, size in sizes.items():
            length = max(plan.smaller[name], 3 if size.step == 1 else 0)
            while length in distinct.values():
                length += size.step
            distinct[name] = length
        yield (first := self._whole(self._inference.nearest(plan.sizes, plan.smaller, distinct)))
        for name in sizes:
            larger = {name: _GROWTH * first[name]}
            yield self._whole(self._inference.nearest(plan.sizes, first, larger))
        yield self._whole(plan.reduced)

    def _whole(self, dims: dict[str, int]) -> dict[str, int]:
        """The sizes, raised until an axis such as `length // page` has no remainder, if it has none
        as declared. Otherwise `get_inputs` may give lengths that outrun their page table."""
        plan = self._plan
        for axis in (axis for each in plan.arguments.values() for axis in each.shape or ()):
            if quotient := _QUOTIENT.fullmatch(axis):
                name, divisor = quotient[1], evaluate(quotient[2], dims)
                if dims[name] % divisor and not evaluate(axis.replace("//", "%"), plan.declared):
                    wanted = {name: -(-dims[name] // divisor) * divisor}
                    dims = self._inference.nearest(plan.sizes, dims, wanted)
        return dims

    def _observed(self, leaves: list[Any], masks: list[str]) -> Observation:
        given = {name: leaves[at] for name, at in self._positions.items()}
        plain = {
            name: Seen(tuple(x.shape), dtype_name(x.dtype))
            for name, x in given.items()
            if torch.is_tensor(x) and x.is_floating_point() and name not in masks
        }
        seen = observe({name: x for name, x in given.items() if name not in plain}, grad=False)
        both = {**plain, **seen.tensors}
        return replace(seen, tensors={name: both[name] for name in given if name in both})

    def _caps(
        self, calls: list[Observation], sizes: list[dict[str, int]]
    ) -> Iterator[tuple[Size, str]]:
        """Numbers such as `max_seqlen` that the models are given, and that stay as they are."""
        built = [self._task.init_arguments(values_of(self._plan.sizes, dims)) for dims in sizes]
        longest = [{seen.longest for seen in call.tensors.values()} for call in calls]
        given = [{**each, **call.numbers} for each, call in zip(built, calls, strict=True)]
        for name in (name for name in given[0] if "max" in name.lower()):
            values = tuple(each[name] for each in given)
            follows = all(value in lengths for value, lengths in zip(values, longest, strict=True))
            if type(values[0]) is int and not (follows and name in calls[0].numbers):
                formulas = {tuple(dims[dim] for dims in sizes): dim for dim in sizes[0]}
                if len({*values}) == 1 or values in formulas:
                    yield values, formulas.get(values, str(values[0]))

    def _is_padded(self, name: str) -> bool:
        """That the reference accepts -1 says little: an index of -1 is the last."""
        return self._takes(name, -1, watch := _SignTests()) and watch.met_a_negative

    def _takes(self, name: str, value: int, mode: Mode | None = None) -> bool:
        leaves, nesting = tree_flatten(self._trial.inputs)
        at = self._positions[name]
        leaves[at] = torch.full(leaves[at].shape, value).to(leaves[at].dtype)
        return self._trial.accepts(tree_unflatten(leaves, nesting), mode)

    def _safe_to_vary(self, declared: Declared, call: Observation) -> Declared:
        """Without the inputs for which only `get_inputs` is known to give valid values."""
        arguments, origins = self._plan.arguments, draws.trace_inputs(self._task)[1]

        def is_tied(name: str) -> bool:
            words = re.findall(r"\w+", str(declared[name][name])) if name in declared else ()
            return bool(arguments.keys() & {*words} - {name})

        def is_safe(name: str, inputs: dict[str, Input]) -> bool:
            if name not in arguments:
                return True
            seen, functions = call.tensors[name], {spec.function for spec in inputs.values()}
            if arguments[name].constant and not is_tied(name):  # As a triangle, it may be built in.
                is_padding = "lengths" in functions and len(seen.shape) == 2
                is_mask = "mask" in seen.traits and inputs[name].function == "derived"
                if functions == {"derived"} or (is_mask and not is_padding):
                    return False
            # Integers that are computed from one draw have to agree, in a way that is not known.
            related = [
                other
                for other, each in call.tensors.items()
                if origins[self._positions[other]].draws & origins[self._positions[name]].draws
                if not (each.floating or is_tied(other))
            ]
            is_guess = any(spec.is_guess for spec in inputs.values())
            return not is_guess and (len(related) < 2 or self._plan.has_free_axes)

        return {name: inputs for name, inputs in declared.items() if is_safe(name, inputs)}

    def _is_accepted(self, plan: Plan) -> bool:
        """Whether the reference takes the ordinary values of that structure."""
        reference = Reference(self._task, replace(plan, state={}, updated=[]))
        try:
            target = module_target("trial", reference, lambda **_: None, ValueError, "")
            call = build_call(target, cases.ordinary(plan, target.domain, self._first), "cpu")
        except (HarnessError, Unrunnable):
            return False
        return self._trial.accepts(reference.arguments(call.bind(lambda _, x: x.values)))
