"""What the screen does for one variant: a call of the kernel, and one of the reference."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fuzzkern.harness.masked import unmasked
from fuzzkern.inputs import dead
from fuzzkern.inputs.base import Operand, input_name
from fuzzkern.model import places
from fuzzkern.oracle.gates import Observation
from fuzzkern.runtime import backend
from fuzzkern.runtime.backward import as_in_training
from fuzzkern.runtime.kernel import differentiable
from fuzzkern.runtime.memory import Buffer, assign
from fuzzkern.runtime.outputs import is_scalar, scalar_tensor
from fuzzkern.runtime.randomness import seeded
from fuzzkern.runtime.reference.evaluation import Evaluation
from fuzzkern.runtime.reference.widening import Widening
from fuzzkern.screen.banks import Bank
from fuzzkern.screen.lanes import Differs, Row

Banks = Mapping[str, torch.Tensor]
"""Tensors with a row for each variant."""
_NOTHING = contextlib.nullcontext()


def _bank_like(tensor: torch.Tensor, capacity: int) -> torch.Tensor:
    return tensor.new_empty((capacity, *tensor.shape))


class KernelStep:
    """Calls the kernel, forward and backward, on inputs that lie between guard zones."""

    def __init__(self, seen: Observation, inputs: Mapping[str, Bank], capacity: int) -> None:
        target, call, run = seen.target, seen.call, seen.run
        self._seen, self._inputs = seen, inputs
        upstream = {f"upstream.{position}": x for position, x in call.gradients.items()}
        self._operands = dict(call.operands()) | upstream
        self._buffers = {
            name: Buffer(
                name, x.values, x.strides, run.conditions.guard_poison, x.offset, slack=True
            )
            for name, x in self._operands.items()
        }
        for name, buffer in self._buffers.items():
            buffer.fill(self._operands[name].values)
        # The structure has passed, so whatever it overwrote is allowed or waived.
        overwritten = {damage.tensor for damage in run.damage}
        overwritten |= set(filter(target.may_overwrite, self._operands))
        self._refilled = [n for n in self._operands if n in inputs or n in overwritten]
        self.results: Banks = {
            place: _bank_like(want if got is None else got, capacity)
            for place, got in run.results.items()
            if (want := seen.expected.results.get(place)) is not None
        }
        self.inputs_after: Banks = {
            name: torch.empty_like(bank.rows)
            for name, bank in inputs.items()
            if name not in overwritten
        }
        """What the varied inputs hold after the call, if that must be what they held before."""

    def __call__(self, row: Row) -> None:
        call, given = self._seen.call, {}
        for name in self._refilled:
            bank = self._inputs.get(name)
            given[name] = row.read(bank.rows) if bank else self._operands[name].values
            assign(self._buffers[name].tensor, given[name])
        leaves: dict[str, torch.Tensor] = {}

        def argument(name: str, operand: Operand) -> torch.Tensor:
            tensor = self._buffers[name].tensor
            if name in call.grad:  # A new leaf each time, since a leaf keeps its first stream.
                is_written = input_name(name) in self._seen.target.inplace
                values = given.get(name, operand.values)
                tensor, leaves[name] = differentiable(tensor.detach(), values, is_written)
            return tensor

        arguments = call.bind(argument)
        with seeded(call.device, call.seed) if self._seen.run.draws else _NOTHING:
            outputs = self._forward(row, arguments)
            if call.gradients:
                self._backward(row, outputs, leaves)
        for name, after in self.inputs_after.items():
            row.write(after, self._buffers[name].tensor)

    def has_damage(self) -> bool:
        """Whether any call wrote to a guard zone, or to an input that no variant changes."""
        for name in self._refilled:
            assign(self._buffers[name].tensor, self._operands[name].values)
        if checker := backend.device_checker(self._seen.call.device):
            return any(checker.read([job for b in self._buffers.values() for job in b.jobs()]))
        return any(buffer.damage() for buffer in self._buffers.values())

    def _forward(self, row: Row, arguments: dict[str, Any]) -> dict[str, Any]:
        seen = self._seen
        returned = places.leaves(seen.target.kernel(**arguments))
        outputs = {place: unmasked(leaf) for place, leaf in returned.items()}
        if outputs.keys() != seen.run.outputs.keys():
            raise Differs
        for place, output in outputs.items():
            if (output is None) != (seen.run.outputs[place] is None):
                raise Differs
            if place in self.results:
                is_number = place in seen.expected.scalars and is_scalar(output)
                values = scalar_tensor(output, seen.call.device) if is_number else output
                row.write(self.results[place], values)
        for name in self._refilled:
            if (place := places.updated(name)) in self.results:
                row.write(self.results[place], self._buffers[name].tensor)
        return outputs

    def _backward(self, row: Row, outputs: dict[str, Any], leaves: dict[str, torch.Tensor]) -> None:
        call, order = self._seen.call, list(self._seen.expected.outputs)
        used = [position for position in call.gradients if outputs[order[position]].requires_grad]
        ends = [outputs[order[position]] for position in used]
        upstream = [self._buffers[f"upstream.{position}"].tensor for position in used]
        differentiate = partial(
            torch.autograd.grad, ends, [*leaves.values()], upstream, allow_unused=True
        )
        found = as_in_training(differentiate, call.device) if used else (None,) * len(leaves)
        for name, gradient in zip(leaves, found, strict=True):
            if (bank := self.results.get(places.gradient(name))) is not None:
                row.write(
                    bank, torch.zeros_like(bank[0]) if gradient is None else gradient.to_dense()
                )


class ReferenceStep:
    """Runs the reference in float64, in the way that it ran for the structure."""

    def __init__(self, seen: Observation, inputs: Mapping[str, Bank], capacity: int) -> None:
        target, expected = seen.target, seen.expected
        self._seen, self._inputs = seen, inputs
        self._function = (target.fast_reference if expected.fused else None) or target.reference
        self.results: Banks = {p: _bank_like(x, capacity) for p, x in expected.results.items()}
        self.masks: Banks = {p: _bank_like(mask, capacity) for p, mask in expected.masks.items()}
        is_special = expected.widened or expected.masks or expected.scalars or seen.run.draws
        has_dead = any(operand.logical for _, operand in seen.call.operands())
        self._is_plain = not (is_special or has_dead or target.inplace or seen.call.grad)

    def __call__(self, row: Row) -> None:
        results, masks = (self._plain(row), {}) if self._is_plain else self._evaluated(row)
        for banks, found in ((self.results, results), (self.masks, masks)):
            if banks.keys() != found.keys():
                raise Differs
            for place, bank in banks.items():
                row.write(bank, found[place])

    def _plain(self, row: Row) -> dict[str, Any]:
        """Gives what `_evaluated` would, at a fraction of its overhead."""

        def widened(name: str, operand: Operand) -> torch.Tensor:
            values = row.read(bank.rows) if (bank := self._inputs.get(name)) else operand.values
            dtype = torch.float64 if values.is_floating_point() else values.dtype
            return values.to(dtype, copy=True, memory_format=torch.contiguous_format)

        returned = self._function(**self._seen.call.bind(widened))
        return {place: out for place, out in places.leaves(returned).items() if out is not None}

    def _evaluated(self, row: Row) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        target, call, expected = self._seen.target, self._seen.call, self._seen.expected

        def logical(name: str, operand: Operand) -> Operand:
            if bank := self._inputs.get(name):
                operand = Operand(row.read(bank.rows), operand.strides, dead=operand.dead)
                operand = operand if operand.dead is None else dead.with_mask(operand, operand.dead)
            return operand.logical or operand

        upstream = {at: logical(f"upstream.{at}", x) for at, x in call.gradients.items()}
        variant = replace(call, arguments=call.bind(logical), _made=dict(upstream))
        evaluation = Evaluation(target, variant, Widening(_operate) if expected.widened else None)
        results = evaluation.forward(self._function)
        results |= evaluation.backward(expected.dtypes) if call.gradients else {}
        return results, evaluation.masks


def _operate(operator: Any, types: Any, args: tuple, kwargs: dict) -> Any:
    return operator(*args, **kwargs)
