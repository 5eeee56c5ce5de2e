"""Comparisons with torch's own result, which need so little memory that the declared size fits.

One is KernelBench's procedure. The other looks for a gross error where the oracle has no room.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from fuzzkern.audit.candidate import Candidate, load_state
from fuzzkern.harness.loading import describe
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.shapes import Dims
from fuzzkern.model.trace import Trace, Unrunnable
from fuzzkern.oracle.gates import is_out_of_memory
from fuzzkern.runtime import backend
from fuzzkern.runtime.kernel import is_plain
from fuzzkern.synth import modules
from fuzzkern.synth.blame import fuzzkerns_code, users_code
from fuzzkern.synth.dry_run import DryRun
from fuzzkern.synth.integer_lists import released
from fuzzkern.synth.reference import Reference
from fuzzkern.synth.shared_draws import SharedDraws

DRAWS = 5
_CHUNK = 2**24
_DRAWN_ON_HOST = 2**23
"""Elements. More are drawn on the device, which gives other values in far less time."""
_GROSS = 0.25
"""Of the result's norm. Lost precision and a few ties that fall otherwise stay far below it."""


class Failed(Exception):
    """The check fails at any tolerance. The message says why."""


def memory_needed(run: DryRun) -> int:
    """Bytes in float32: both models' parameters, and an intermediate or two for each output."""
    return 4 * (2 * run.given + 4 * run.largest)


@dataclass
class TorchComparison:
    reference: Reference
    candidate: Candidate
    dims: Dims
    device: str
    clock: Clock

    def kernelbench_tolerance(self) -> float:
        """The least `atol = rtol` with which KernelBench's evaluator passes. Raises Failed.

        Like that, it builds both models under one seed, copies no parameter, leaves them in the
        mode in which they were built, and casts every tensor to the working dtype.
        """
        task, sizes = self.reference.task, self.reference.sizes(self.dims)
        dtype = getattr(torch, self.reference.plan.dtypes[0])

        def cast(values: list[Any]) -> list[Any]:
            return [x.to(self.device, dtype) if torch.is_tensor(x) else x for x in values]

        with self._in_reference():
            arguments = cast(task.init_inputs(sizes))
            torch.manual_seed(modules.SEED)
            with modules.Relocated("cpu") if self.device == "cpu" else contextlib.nullcontext():
                model = task.model_class(*arguments).to(self.device, dtype)
        with self._in_candidate(), users_code():
            torch.manual_seed(modules.SEED)
            model_new = self.candidate.model_class(*arguments).to(self.device, dtype)
        with modules.seeded(modules.SEED):
            seeds = [int(torch.randint(0, 2**32 - 1, (1,))) for _ in range(DRAWS)]
        given = sum(x.numel() for x in task.dry_run(sizes).inputs if torch.is_tensor(x))
        drawn_on = "cpu" if given <= _DRAWN_ON_HOST else self.device

        def trial(seed: int) -> float:
            with self._in_reference():
                torch.manual_seed(seed)
                inputs = cast(released(task.inputs(sizes, drawn_on)))
                torch.manual_seed(seed)
            try:
                with self._in_reference(), modules.Relocated(self.device):
                    wanted = model(*inputs)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                why = describe(error, task.path)
                raise Failed(
                    f"the reference raises, once KernelBench casts to {dtype}: {why}"
                ) from None
            if not torch.is_tensor(wanted):
                raise Failed("KernelBench compares one tensor, and the reference returns more")
            return self._compared([wanted], model_new, inputs, _gap)

        if math.isinf(worst := max(map(trial, seeds))):
            raise Failed("NaN or Inf")
        return worst

    def require_no_gross_error(self) -> None:
        """One draw, with the audit's matched parameters and mode. Raises Failed."""
        task, plan = self.reference.task, self.reference.plan
        sizes, device = self.reference.sizes(self.dims), self.device
        with self._in_reference():
            model = task.model(sizes)
            state = modules.tensors_of(model)
            given = {name: state[entry.path].detach().clone() for name, entry in plan.state.items()}
            for tensor in state.values():
                tensor.data = tensor.to(device)
            modules.set_mode(model, plan.training[0])
            torch.manual_seed(modules.SEED)
            inputs = tree_map_only(torch.Tensor, lambda x: x.to(device), task.inputs(sizes, device))
            overwrites = any(argument.overwritten for argument in plan.arguments.values())
            copies = tree_map_only(torch.Tensor, torch.clone, inputs) if overwrites else inputs
            with modules.Relocated(device), self._same_draws():
                wanted = modules.outputs_of(model, copies, device)
        with self._in_candidate():
            model_new = self.candidate.model(task, sizes)
            load_state(model_new, plan.links, given)
            with users_code():
                modules.set_mode(model_new.to(device), plan.training[0])
        if plan.float_inputs:
            inputs = modules.as_floats(inputs, getattr(torch, plan.dtypes[0]))
        with self._same_draws():
            error = self._compared(wanted, model_new, inputs, _relative_error)
        if error > _GROSS:
            raise Failed(f"its error is {error:.2g} times the size of the result")

    def _same_draws(self) -> contextlib.AbstractContextManager[Any]:
        if not self.reference.plan.draws:
            return contextlib.nullcontext()
        torch.manual_seed(modules.SEED)
        return SharedDraws(self.device)

    def _compared(
        self, wanted: list[Any], model: nn.Module, inputs: list[Any], measure: Callable[..., float]
    ) -> float:
        with self._in_candidate():
            got = self.candidate.forward(model, inputs, self.device)
        if difference := _difference_in_kind(wanted, got):
            raise Failed(difference)
        try:
            pairs = zip(wanted, got, strict=True)
            return max([0.0, *(measure(*pair) for pair in pairs if pair[0] is not None)])
        except Exception as error:
            if all(output is None or is_plain(output, self.device) for output in got):
                raise
            raise Failed(f"the output cannot be compared: {error}") from None

    @contextlib.contextmanager
    def _in_reference(self) -> Iterator[None]:
        self.clock.enter(Phase.OURS)
        with torch.no_grad(), users_code():
            yield
            self._synchronize()

    @contextlib.contextmanager
    def _in_candidate(self) -> Iterator[None]:
        clock = self.clock
        trace = Trace(progress=lambda: clock.enter(Phase.KERNEL), compiling=clock.pause)
        clock.enter(Phase.KERNEL)
        try:
            with fuzzkerns_code(self.device), backend.tracing(trace), self.candidate.guarded():
                with torch.no_grad():
                    yield
                self._synchronize()
        except (Exception, SystemExit) as error:
            if isinstance(cause := backend.explain(error), Unrunnable):
                raise cause from None
            raise Failed(describe(cause, "ModelNew")) from None
        clock.enter(Phase.OURS)

    def _synchronize(self) -> None:
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)


def _difference_in_kind(wanted: list[Any], got: list[Any]) -> str:
    """Describes the first difference in the outputs' number, types, dtypes or shapes, if any."""

    def kind(output: Any) -> str:
        is_tensor = torch.is_tensor(output)
        return f"{output.dtype} {list(output.shape)}" if is_tensor else type(output).__name__

    if len(wanted) != len(got):
        return f"there are {len(got)} outputs, not {len(wanted)}"
    for found, right in zip(map(kind, got), map(kind, wanted), strict=True):
        if found != right:
            return f"the output is {found}, not {right}"
    return ""


def _chunks(want: torch.Tensor, got: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for a, b in zip(want.flatten().split(_CHUNK), got.flatten().split(_CHUNK), strict=True):
        if a.numel():
            yield a.double(), b.double()


def _gap(want: torch.Tensor, got: torch.Tensor) -> float:
    """The least `atol = rtol` with which `torch.allclose(want, got)` holds."""
    gaps = [
        ((a - b).abs_() / (1 + b.abs()))
        .masked_fill_(a == b, 0)
        .nan_to_num_(math.inf, math.inf)
        .max()
        for a, b in _chunks(want, got)
    ]
    return max(map(float, gaps), default=0.0)


def _relative_error(want: torch.Tensor, got: torch.Tensor) -> float:
    """In norm, where `want` is finite. Integers count by the share that differ."""
    error = size = 0.0
    for a, b in _chunks(want, got):
        if want.is_floating_point():
            error += float((a - b).where(a.isfinite(), 0).nan_to_num_(math.inf).square_().sum())
            size += float(a.nan_to_num(0, 0, 0).square_().sum())
        else:
            error, size = error + float((a != b).sum()) * _GROSS, size + len(a)
    # A result that cancels to zero is all rounding error.
    return math.sqrt(error / (size + 1e-8 * want.numel())) if error else 0.0
