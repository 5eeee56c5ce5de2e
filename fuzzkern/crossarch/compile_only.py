"""Runs a target's launchers, forward and backward, for a GPU that is not there.

Kernels are compiled and not run. If a launcher turns out to read what one of them writes, the call
starts again with the launches so far interpreted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fuzzkern.backends.fake_cuda import faking_cuda
from fuzzkern.backends.triton.grid import Grid
from fuzzkern.backends.triton.offline import launches as offline
from fuzzkern.backends.triton.offline import replica
from fuzzkern.backends.triton.offline.builds import Build
from fuzzkern.crossarch.skipped_writes import SkippedWrites
from fuzzkern.harness.loading import describe
from fuzzkern.harness.target import Target
from fuzzkern.inputs.base import input_name
from fuzzkern.model import places
from fuzzkern.model.trace import NeedsCompile, Trace, Unrunnable
from fuzzkern.runtime.backend import tracing
from fuzzkern.runtime.call import Call, Operand
from fuzzkern.runtime.memory import Buffer, assign

_STEPS = 10**6
"""For one interpreted launch: a quarter of a minute or so."""


@dataclass
class CompiledCall:
    launches: list[list[Build]] = field(default_factory=list)
    """For each launch, the builds that it had to choose from."""
    guessed: list[list[Build]] = field(default_factory=list)
    """The launches that came after the launcher had read a value that is not known."""
    failure: offline.Failure | None = None
    """The launch that would not load, if one ended the call."""
    gap: str = ""
    """Why the call could not be followed to its end."""


class _NeedsValues(Unrunnable):
    pass


def compile_call(
    target: Target, call: Call, how: offline.Launches, pause: Callable[[bool], None]
) -> CompiledCall:
    """Compiles the call's launches, with `pause` around that. Raises NeedsCompile if forbidden."""
    interpreted = 0
    while True:
        attempt = _Attempt(target, call, how, interpreted)
        try:
            return attempt.run(Trace(config=call.config, compiling=pause))
        except _NeedsValues:
            interpreted = max(attempt.count, 2 * interpreted)


def placed(operand: Operand) -> torch.Tensor:
    """A tensor with the operand's strides and offset, and so with its alignment on a GPU."""
    tensor = Buffer("", operand.values, operand.strides, 0, operand.offset, slack=True).tensor
    assign(tensor, operand.values)
    return tensor


class _Attempt:
    def __init__(self, target: Target, call: Call, how: offline.Launches, interpreted: int) -> None:
        """Interprets the first `interpreted` launches."""
        self._target, self._call, self._interpreted = target, call, interpreted
        self._launches = replace(how, execute=self._execute, seen=[], raised=[])
        self._skipped = SkippedWrites(self._on_read, zeroed=interpreted > 0)
        self._read_only: set[torch.UntypedStorage] = set()
        self._why_unknown = ""
        self._certain: int | None = None
        self.count = 0

    def run(self, trace: Trace) -> CompiledCall:
        result = CompiledCall()
        try:
            with tracing(trace), offline.recording(self._launches):
                self._forward_and_backward()
        except (_NeedsValues, NeedsCompile):
            raise
        except (Exception, SystemExit, Unrunnable) as error:
            if not isinstance(error, self._target.rejects):
                result.failure = self._failed_launch(error)
                result.gap = "" if result.failure else self._explained(error)
        seen = self._launches.seen
        if self._certain is None:
            return replace(result, launches=seen)
        gap = f"a launcher reads values that are not known, since {self._why_unknown}"
        return CompiledCall(seen[: self._certain], seen[self._certain :], gap=gap)

    def _forward_and_backward(self) -> None:
        leaves: list[torch.Tensor] = []

        def argument(name: str, operand: Operand) -> torch.Tensor:
            tensor = self._place(name, operand)
            if name not in self._call.grad:
                return tensor
            if input_name(name) not in self._target.inplace:
                leaves.append(tensor.requires_grad_())
                return tensor
            leaves.append(operand.values.detach().requires_grad_())
            return tensor.copy_(leaves[-1])  # Autograd forbids updating a leaf in place.

        arguments = self._call.bind(argument)
        with faking_cuda(), self._skipped:
            returned = places.outputs_of(self._target.kernel(**arguments))
        outputs, gradients = [], []
        for position, output in enumerate(returned if leaves else ()):
            if isinstance(output, torch.Tensor) and output.requires_grad:
                if upstream := self._call.gradient(position, output.shape, output.dtype):
                    outputs.append(output)
                    gradients.append(self._place(f"upstream.{position}", upstream))
        if outputs:
            with self._skipped:
                torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)

    def _place(self, name: str, operand: Operand) -> torch.Tensor:
        tensor = placed(operand)
        if not self._target.may_overwrite(input_name(name)):
            self._read_only.add(tensor.untyped_storage())
        return tensor

    def _execute(self, build: Build, grid: Grid, values: Sequence[Any]) -> None:
        self.count += 1
        is_known = not self._skipped.has_any(replica.tensors_among(values))
        if self.count <= self._interpreted and is_known:
            if not (why_not := replica.interpret(build, grid, values, _STEPS)):
                return
            self._why_unknown = self._why_unknown or why_not
        tensors = replica.tensors_among([arg for arg in values if not build.spares(arg)])
        self._skipped.add(t for t in tensors if t.untyped_storage() not in self._read_only)

    def _on_read(self) -> None:
        if self.count > self._interpreted:
            raise _NeedsValues
        if self._certain is None:
            self._certain = len(self._launches.seen)

    def _failed_launch(self, error: BaseException | None) -> offline.Failure | None:
        """The launch that caused the error. One that the launcher recovered from does not count."""
        while error is not None:
            for raised, failure in self._launches.raised:
                if raised is error:
                    return failure
            error = error.__cause__
        return None

    def _explained(self, error: BaseException) -> str:
        if isinstance(error, Unrunnable):
            return str(error)
        if self.count > self._interpreted:
            raise _NeedsValues  # An index that no kernel has written is out of range, say.
        return describe(error, f"{self._target.file}:{self._target.line}")[:500]
