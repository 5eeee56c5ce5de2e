"""KernelBench's own check: five draws of `get_inputs`, and `allclose` against torch's result."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from fuzzkern.audit import modules
from fuzzkern.audit.candidate import Candidate, load_state
from fuzzkern.audit.reference import Reference
from fuzzkern.audit.task import DryRun
from fuzzkern.execution import triton
from fuzzkern.execution.clock import Clock, Phase
from fuzzkern.execution.trace import Trace, Unrunnable
from fuzzkern.spec.domain import Dims
from fuzzkern.spec.loading import describe

DRAWS = 5
_CHUNK = 2**24


def memory_needed(run: DryRun) -> int:
    """In float32: both models' parameters, and an intermediate or two beside each output."""
    return 4 * (2 * run.given + 4 * run.largest)


def needed_tolerance(
    reference: Reference, candidate: Candidate, dims: Dims, device: str, clock: Clock
) -> tuple[float, str]:
    """The least `atol = rtol` that passes every draw, and why, if none does."""
    task, plan, sizes = reference.task, reference.plan, reference.sizes(dims)
    ours = task.model(sizes)
    state = modules.tensors_of(ours)
    given = {name: state[own.path] for name, own in plan.state.items()}
    trace = Trace(progress=lambda: clock.enter(Phase.KERNEL), compiling=clock.pause)
    with modules.seeded(modules.SEED):
        seeds = [int(torch.randint(0, 2**32 - 1, (1,))) for _ in range(DRAWS)]
    worst, theirs = 0.0, None
    for seed in seeds:
        clock.enter(Phase.OURS)
        torch.manual_seed(seed)
        inputs = tree_map_only(torch.Tensor, lambda x: x.to(device), task.inputs(sizes, device))
        if theirs is None:
            given = {name: own.detach().clone() for name, own in given.items()}
            _ready(ours, device, plan.training[0])
        with torch.no_grad(), modules.Relocated(device):
            overwrites = any(own.overwritten for own in plan.arguments.values())
            copies = tree_map_only(torch.Tensor, torch.clone, inputs) if overwrites else inputs
            wanted = modules.flattened(ours(*copies), device)
        clock.enter(Phase.KERNEL)
        try:
            with triton.tracing(trace), candidate.watched(), torch.no_grad():
                if theirs is None:
                    theirs = candidate.model(task, sizes)
                    load_state(theirs, plan.links, given)
                    modules.set_mode(theirs.to(device), plan.training[0])
                got = modules.flattened(candidate.forward(theirs, inputs, device), device)
            if device != "cpu":
                torch.cuda.synchronize(device)
            clock.enter(Phase.OURS)
            worst = max([worst, *(_gap(*pair) for pair in zip(wanted, got, strict=True))])
        except (Exception, SystemExit) as error:
            if isinstance(cause := triton.explain(error), Unrunnable):
                raise cause from None
            return math.inf, describe(cause, "ModelNew")[:500]
        del inputs, copies, wanted, got
    return worst, "NaN or Inf" if math.isinf(worst) else ""


def _ready(model: nn.Module, device: str, training: bool) -> None:
    for tensor in modules.tensors_of(model).values():
        tensor.data = tensor.to(device)
    modules.set_mode(model, training)


def _gap(want: Any, got: Any) -> float:
    """As `torch.allclose(want, got)` has it."""
    if want is None and got is None:
        return 0.0
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        raise ValueError(
            f"the output is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
        )
    gaps = [0.0]
    for a, b in zip(want.flatten().split(_CHUNK), got.flatten().split(_CHUNK), strict=True):
        a, b = a.double(), b.double()
        gap = ((a - b).abs_() / (1 + b.abs())).masked_fill_(a == b, 0)
        gaps += [float(gap.nan_to_num_(math.inf, math.inf).max())] if gap.numel() else []
    return max(gaps)
