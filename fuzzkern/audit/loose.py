"""KernelBench's own check: five draws of `get_inputs`, and `allclose` against torch's result."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fuzzkern.audit.candidate import Candidate, load_state
from fuzzkern.harness.loading import describe
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.shapes import Dims
from fuzzkern.model.trace import Trace, Unrunnable
from fuzzkern.runtime import backend
from fuzzkern.runtime.kernel import is_plain
from fuzzkern.synth import modules
from fuzzkern.synth.blame import fuzzkerns_code, users_code
from fuzzkern.synth.reference import Reference
from fuzzkern.synth.task import DryRun

DRAWS = 5
_CHUNK = 2**24


def memory_needed(run: DryRun) -> int:
    """Bytes in float32: both models' parameters, and an intermediate or two for each output."""
    return 4 * (2 * run.given + 4 * run.largest)


def needed_tolerance(
    reference: Reference, candidate: Candidate, dims: Dims, device: str, clock: Clock
) -> tuple[float, str]:
    """The least `atol = rtol` that passes every draw, and why, if none does."""
    task, plan, sizes = reference.task, reference.plan, reference.sizes(dims)
    model = task.model(sizes)
    state = modules.tensors_of(model)
    given = {name: state[entry.path] for name, entry in plan.state.items()}
    trace = Trace(progress=lambda: clock.enter(Phase.KERNEL), compiling=clock.pause)
    with modules.seeded(modules.SEED):
        seeds = [int(torch.randint(0, 2**32 - 1, (1,))) for _ in range(DRAWS)]
    worst, model_new = 0.0, None
    for seed in seeds:
        clock.enter(Phase.OURS)
        torch.manual_seed(seed)
        inputs = tree_map_only(torch.Tensor, lambda x: x.to(device), task.inputs(sizes, device))
        if model_new is None:
            given = {name: tensor.detach().clone() for name, tensor in given.items()}
            for tensor in state.values():
                tensor.data = tensor.to(device)
            modules.set_mode(model, plan.training[0])
        with torch.no_grad(), modules.Relocated(device):
            overwrites = any(argument.overwritten for argument in plan.arguments.values())
            copies = tree_map_only(torch.Tensor, torch.clone, inputs) if overwrites else inputs
            wanted = modules.outputs_of(model, copies, device)
        clock.enter(Phase.KERNEL)
        try:
            with (
                fuzzkerns_code(device),
                backend.tracing(trace),
                candidate.guarded(),
                torch.no_grad(),
            ):
                if model_new is None:
                    model_new = candidate.model(task, sizes)
                    load_state(model_new, plan.links, given)
                    with users_code():
                        modules.set_mode(model_new.to(device), plan.training[0])
                got = candidate.forward(model_new, inputs, device)
            if device != "cpu":
                torch.cuda.synchronize(device)
        except (Exception, SystemExit) as error:
            if isinstance(cause := backend.explain(error), Unrunnable):
                raise cause from None
            return math.inf, describe(cause, "ModelNew")[:500]
        clock.enter(Phase.OURS)
        if difference := _difference_in_kind(wanted, got):
            return math.inf, difference
        try:
            worst = max([worst, *(_gap(*pair) for pair in zip(wanted, got, strict=True))])
        except Exception as error:
            if all(output is None or is_plain(output, device) for output in got):
                raise
            return math.inf, f"the output cannot be compared: {error}"[:500]
        del inputs, copies, wanted, got
    return worst, "NaN or Inf" if math.isinf(worst) else ""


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


def _gap(want: Any, got: Any) -> float:
    """The least `atol = rtol` with which `torch.allclose(want, got)` holds."""
    if want is None and got is None:
        return 0.0
    gaps = [0.0]
    for a, b in zip(want.flatten().split(_CHUNK), got.flatten().split(_CHUNK), strict=True):
        a, b = a.double(), b.double()
        gap = ((a - b).abs_() / (1 + b.abs())).masked_fill_(a == b, 0)
        gaps += [float(gap.nan_to_num_(math.inf, math.inf).max())] if gap.numel() else []
    return max(gaps)
