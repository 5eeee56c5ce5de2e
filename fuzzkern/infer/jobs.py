"""All that runs the user's functions. It happens in a worker where there can be one."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import fuzzkern as fk
from fuzzkern.errors import HarnessError
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.target import Target
from fuzzkern.infer import peer, transport
from fuzzkern.infer.declaration import Declaration
from fuzzkern.infer.pair import Pair
from fuzzkern.infer.targets import target_of
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.executor import ExecRequest
from fuzzkern.model.trace import Trace, Unrunnable
from fuzzkern.oracle.gates import Observation
from fuzzkern.runtime import backend
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.kernel import is_lost
from fuzzkern.runtime.memory import bits
from fuzzkern.runtime.reference.evaluation import users_code

PLACEHOLDER = fk.target(reference=lambda x: x, inputs={"x": fk.tensor("1")}, name="compare")(
    lambda x: x
)
"""A worker has to load a target before it takes jobs."""
INHERITED: dict[str, Jobs] = {}
"""What a forked worker finds in its memory, and a new process loads, by the pair's file."""


class Jobs:
    """Each public method is a job. Its arguments and its result are JSON."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._target = functools.lru_cache(8)(lambda text: target_of(pair, Declaration.loads(text)))

    def ready(self, clock: Clock) -> None:
        backend.self_test()

    def run(self, clock: Clock, declaration: str, request: Mapping[str, Any]) -> dict[str, Any]:
        """Judges a case. Also gives what `Host` keeps of the latest one."""
        pair, target, observed = self._pair, self._target(declaration), list[Observation]()
        executor = InProcessExecutor(target, pair.device, clock, on_observation=observed.append)
        asked = ExecRequest.from_json(request)
        with torch.set_grad_enabled(pair.grad_enabled):
            (result,) = executor.run([asked.in_process(asked.case)])
        if observed and Declaration.loads(declaration).has_peer:
            clock.enter(Phase.OURS)
            verdict = peer.compared(result.verdict, observed[-1], pair.function("reference"))
            result = replace(result, verdict=verdict)
            clock.enter(Phase.IDLE)
        outputs = observed[-1].run.outputs.values() if observed else ()
        dtypes = [str(out.dtype) if torch.is_tensor(out) else None for out in outputs]
        multiplies = bool(observed) and _may_multiply(observed[-1].run.trace, pair.device)
        return {"result": result.to_json(), "dtypes": dtypes, "multiplies": multiplies}

    def try_reference(self, clock: Clock, declaration: str, on_host: bool) -> dict[str, Any]:
        """Calls the reference, in its own dtypes, on ordinary values at the observed sizes."""
        device, trace = "cpu" if on_host else self._pair.device, Trace()
        clock.enter(Phase.OURS)
        try:
            target, declared = self._target(declaration), Declaration.loads(declaration)
            case = replace(nominal_case(target.domain), dtype=declared.dtype, grad=())
            call = build_call(target, case.with_dims(declared.sizes[0]), device)
            given = call.bind(lambda _, operand: operand.values.contiguous().clone())
            with backend.tracing(trace), torch.no_grad(), users_code(target):
                self._pair.function("reference")(**given)
            if is_lost(self._pair.device):
                return {"error": "the reference faulted the device", "device_lost": True}
            updated = [
                name
                for name, operand in call.operands()
                if given[name]._version or not torch.equal(bits(given[name]), bits(operand.values))
            ]
            return {"error": "", "updated": updated, "launches": trace.launches}
        except (ReferenceRaised, Unrunnable, HarnessError, torch.OutOfMemoryError) as error:
            return {"error": str(error), "device_lost": is_lost(self._pair.device)}
        finally:
            clock.enter(Phase.IDLE)


def _may_multiply(trace: Trace, device: str) -> bool:
    """Whether the call may have used tensor cores, or the interpreter's model of them."""
    files = {kernel.__code__.co_filename for kernel in trace.kernels}
    return device != "cpu" or any("dot" in line for f in files for line in linecache.getlines(f))


def answer(_: Target, device: str, clock: Clock, file: str, job: str, **arguments: Any) -> Any:
    """A worker's entry point. `file` holds the pair, unless the worker has inherited it."""
    if file not in INHERITED:
        clock.enter(Phase.COMPILING)  # Importing the user's modules has no short time limit.
        try:
            INHERITED[file] = Jobs(transport.unpack(Path(file).read_bytes()))
        except transport.NotTransportable as reason:
            raise HarnessError(str(reason)) from None
        clock.enter(Phase.IDLE)
    return getattr(INHERITED[file], job)(clock, **arguments)
