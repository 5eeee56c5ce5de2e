"""Writes a recorded form as the source of a target, and its calls as seeds."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fuzzkern.harness.domain import Domain
from fuzzkern.infer.arguments import accepted
from fuzzkern.infer.declaration import Declaration, Input, derived
from fuzzkern.infer.forms import Form, Recorder
from fuzzkern.infer.naming import Namespace
from fuzzkern.infer.observed import Seen
from fuzzkern.model.case import Case, Layout, Recipe, Values

_WIDTH = 100
_MOST_SEEDS = 8
_UPSTREAM = "upstream=fk.gradient(range=(-10, 10), contiguous=True, align=16),"
_REJECTS = "rejects=(AssertionError, NotImplementedError, ValueError),"


@dataclass(frozen=True)
class Recorded:
    """One target of the harness."""

    name: str
    recorder: Recorder
    form: Form
    declaration: Declaration
    domain: Domain
    notes: Sequence[str]

    def source(self, namespace: Namespace) -> str:
        declaration, calls = self.declaration, self.form.calls
        inputs: dict[str, Input] = {}
        slots = {}
        for name, spec in declaration.inputs.items():
            seen = [call.tensors[name] for call in calls if name in call.tensors]
            inputs |= _as_seen(name, spec, seen)
            if seen and (order := _permutation(seen)):
                back = tuple(order.index(axis) for axis in range(len(order)))
                slots[name] = f"{name}.permute{order}.contiguous().permute{back}"
        numbers = {n: x for n, x in calls[0].numbers.items() if n not in inputs}
        slots |= {name: namespace.expression(number) for name, number in numbers.items()}
        slots["device"] = f"{next(iter(calls[0].tensors))}.device"
        dims = {name: (dim.low, dim.high) for name, dim in self.domain.dims.items()}
        terms = {**declaration.terms, "nominal": dict(self.domain.nominal)}
        if isinstance(terms.get("out_dtype"), list):
            terms["out_dtype"] = tuple(terms["out_dtype"])
        parts, reference = [], "None"
        if declaration.has_reference:
            reference = namespace.unique(f"{self.name}_reference")
            plain = {key: text for key, text in slots.items() if key not in inputs}
            parts += [self._function(reference, self.recorder.reference, plain, namespace), "\n"]
        lines = [f'name="{self.name}",', f"reference={reference},"]
        lines += replace(declaration, inputs=inputs, dims=dims, terms=terms).lines()
        lines += [*[_UPSTREAM] * bool(declaration.grad), _REJECTS]
        notes = (f"Inferred from {len(calls)} call{'s' * (len(calls) > 1)}.", *self.notes)
        parts += (f"# {line}" for note in notes for line in textwrap.wrap(note, _WIDTH - 2))
        parts += ["@fk.target(", textwrap.indent("\n".join(lines), "    "), ")"]
        name = namespace.unique(f"fuzz_{self.name}")
        return "\n".join([*parts, self._function(name, self.recorder.function, slots, namespace)])

    def _function(self, name: str, called: Any, slots: dict[str, str], namespace: Namespace) -> str:
        form, first = self.form, self.form.calls[0]
        arguments = namespace.arguments(form.args, accepted(called, form.kwargs), slots)
        names = [n for n in self.declaration.inputs if n in first.tensors or n in first.numbers]
        lines, indent = [_call(f"def {name}", names, "") + ":"], "    "
        if form.settings.autocast:
            lines.append(
                f"    with torch.autocast({slots['device']}.type, {form.settings.autocast}):"
            )
            indent *= 2
        return "\n".join(
            [*lines, _call(f"return {namespace.expression(called)}", arguments, indent)]
        )

    def seeds(self) -> list[dict[str, Any]]:
        """A case for each shape that was seen."""
        declaration, cases = self.declaration, {}
        tensors = {
            name: Recipe(values=Values(scale=spec.scale, shift=spec.shift))
            for name, spec in declaration.inputs.items()
            if (spec.scale, spec.shift) != (1, 0)
        }
        for dims, call in zip(declaration.sizes, self.form.calls, strict=True):
            scalars = {
                name: call.numbers[name]
                for name, spec in declaration.inputs.items()
                if spec.function == "choice" and repr(call.numbers[name]) in spec.arguments
            }
            case = Case(dims, declaration.dtype, tensors, scalars, grad=declaration.grad)
            cases[case.dumps()] = case.to_json()
        return list(cases.values())[:_MOST_SEEDS]


def _call(head: str, arguments: Sequence[str], indent: str) -> str:
    if len(line := f"{indent}{head}({', '.join(arguments)})") < _WIDTH:
        return line
    return "\n".join([f"{indent}{head}(", *(f"{indent}    {a}," for a in arguments), f"{indent})"])


def _as_seen(name: str, spec: Input, seen: Sequence[Seen]) -> dict[str, Input]:
    """The input, narrowed to the layouts and the segments that the calls had."""
    if spec.function == "offsets" and not spec.may_be_empty:
        total, segments, dtype = (argument.rpartition("=")[2] for argument in spec.arguments)
        lengths = Input("lengths", (segments, "low=1", f"total={total}", f"dtype={dtype}"))
        sums = f"{name}_lengths.cumsum(0, dtype={name}_lengths.dtype)"
        boundaries = derived((), f"torch.nn.functional.pad({sums}, (1, 0))", f"{name}_lengths")
        return {f"{name}_lengths": lengths, name: boundaries}
    if spec.function not in ("tensor", "indices") or not seen:
        return {name: spec}
    axes = spec.arguments[0].strip('"').split()
    dense = len(axes) if _permutation(seen) else min(map(_dense_axes, seen))
    contiguous = "True" if dense == len(axes) else f'"{" ".join(axes[len(axes) - dense :])}"'
    layout = [f"contiguous={contiguous}"] * (dense > 0 or not axes) + ["align=16"] * spec.aligned
    return {name: replace(spec, arguments=(*spec.arguments, *layout))}


def _dense_axes(seen: Seen) -> int:
    """How many of the last axes are contiguous. A broadcast one counts: it may be filled in."""
    layout, rank = seen.layout, len(seen.shape)

    def limits() -> Iterator[int]:
        yield from (at for at, axis in enumerate(layout.order) if axis != sorted(layout.order)[at])
        yield from (axis + 1 for axis, pad in enumerate(layout.pad) if pad)
        yield from (axis for axis, step in enumerate(layout.step) if step)

    return min(limits(), default=rank)


def _permutation(seen: Sequence[Seen]) -> tuple[int, ...]:
    """The axes from outermost to innermost, if every call had them so, and not in their order."""
    order, rank = seen[0].layout.order, len(seen[0].shape)
    if not order or any(each.layout != Layout(order) for each in seen):
        return ()
    inner_first = dict.fromkeys((*order, *range(rank)))
    return tuple(rank - 1 - axis for axis in reversed(inner_first))
