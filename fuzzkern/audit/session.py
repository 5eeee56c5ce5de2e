"""The worker's side of an audit. It holds the pair between requests, as CUDA is slow to start."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fuzzkern.audit import gradients, loose
from fuzzkern.audit.candidate import Candidate
from fuzzkern.audit.cases import ordinary
from fuzzkern.audit.formats.loading import open_task
from fuzzkern.audit.pair import pair_target
from fuzzkern.audit.structure import surveyed
from fuzzkern.backends.fake_gpu import LIBRARIES
from fuzzkern.errors import HarnessError
from fuzzkern.harness.loading import describe
from fuzzkern.harness.target import Target
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.executor import ExecRequest
from fuzzkern.model.trace import TooCostly, Trace, Unrunnable
from fuzzkern.oracle.gates import is_out_of_memory
from fuzzkern.runtime import backend
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.kernel import is_lost
from fuzzkern.runtime.reference.expected import run_reference
from fuzzkern.synth import matching
from fuzzkern.synth.blame import fuzzkerns_code
from fuzzkern.synth.dims import Inference, with_free_axes
from fuzzkern.synth.plan import Match, Plan
from fuzzkern.synth.reference import TRAINING, Reference
from fuzzkern.workers.provenance import provenance
from fuzzkern.workers.serve import run_request


def run_step(
    _: Target, device: str, clock: Clock, files: list[str], adopted: Any, step: str, **given: Any
) -> Any:
    """The job behind `PairExecutor.ask`: calls the method `step`, under the `adopted` plan."""
    try:
        session = _session(device, clock, *files)
        session.adopt(adopted)
        return {"value": getattr(session, step)(**given)}
    except Unrunnable as reason:
        return {"unrunnable": str(reason)}
    finally:
        clock.enter(Phase.IDLE)


class Session:
    """One pair in one worker. Its public methods are the steps that `PairExecutor.ask` names."""

    def __init__(
        self,
        device: str,
        clock: Clock,
        reference: str,
        candidate: str,
        harness: str,
        settings: str = "",
    ) -> None:
        self._device, self._clock, self._harness = device, clock, Path(harness)
        self._paths, folder = (Path(reference), Path(candidate)), self._harness.parent
        with self._blaming(reference):
            self._task = open_task(self._paths[0], Path(settings) if settings else None, folder)
        self._candidate = functools.cache(
            lambda: Candidate(self._paths[1], folder / "builds", self._task)
        )
        self._plan: dict[str, Any] | None = None
        self._kernel_calls = 0

    def survey(self, memory: int) -> dict[str, Any]:
        with self._blaming(self._paths[0]):
            tick = functools.partial(self._clock.enter, Phase.KERNEL)
            plan = surveyed(self._task, self._device, memory, tick)
        return {"plan": plan.to_json(), "loose": loose.memory_needed(self._task.dry_run(()))}

    def nearest(self, start: dict[str, int], wanted: dict[str, int]) -> dict[str, int]:
        inference = Inference(self._task, functools.partial(self._clock.enter, Phase.OURS))
        return inference.nearest(self._reference.plan.sizes, start, wanted)

    def completed(self, dims: dict[str, int]) -> dict[str, int]:
        self._clock.enter(Phase.OURS)
        try:
            inputs = tree_leaves(self._task.template(self._reference.sizes(dims)))
        except Exception:  # A case of these sizes will show it.
            return dims
        return with_free_axes(self._reference.plan.sizes, dims, inputs)

    def has_room(self, dims: dict[str, int]) -> bool:
        self._clock.enter(Phase.OURS)
        try:
            self._reference.check_room(dims)
        except TooCostly:
            return False
        return True

    def load(self) -> bool:
        """Imports the candidate. Returns False if that calls `sys.exit`."""
        try:
            with self._blaming(self._paths[1], Exception):
                self._candidate()
        except SystemExit:
            return False
        return True

    def match(self, plan: dict[str, Any], dims: dict[str, int]) -> dict[str, Any]:
        reference = Reference(self._task, Plan.from_json(plan))
        candidate = self._candidate()

        def matched(dims: dict[str, int]) -> Match:
            with self._blaming(self._paths[1]):
                return matching.match(
                    reference.plan.state,
                    functools.partial(self._task.model, reference.sizes(dims)),
                    functools.partial(candidate.model, self._task, reference.sizes(dims)),
                )

        found = matched(dims)
        # A square weight may be transposed or not. One of another shape shows which.
        if found.doubt and (wanted := matching.unequal_sizes(reference.plan, dims)):
            inference = Inference(self._task, functools.partial(self._clock.enter, Phase.OURS))
            with contextlib.suppress(HarnessError, Unrunnable):
                other = matched(inference.nearest(reference.plan.sizes, dims, wanted))
                found = matching.settled_by(reference.plan.state, found, other)
        return asdict(found)

    def domain(self) -> dict[str, Any]:
        return self._target.domain.to_json()

    def provenance(self) -> dict[str, str]:
        return provenance(self._target)

    def warm_up(self) -> None:
        """Loads the device's libraries, with no call of the candidate."""
        target, plan = self._target, self._reference.plan
        if self._device != "cpu":
            backend.device_checker(self._device)
            with contextlib.suppress(Exception):  # The case itself will show it.
                case = ordinary(plan, target.domain, plan.reduced)
                call = build_call(target, case, self._device)
                self._clock.enter(Phase.OURS)
                run_reference(target, call, math.inf)

    def run(self, request: dict[str, Any], watch: bool) -> dict[str, Any]:
        """Runs an `ExecRequest`. With `watch`, which is slow, also lists calls of extensions."""
        self._kernel_calls, parsed = 0, ExecRequest.from_json(request)
        with contextlib.ExitStack() as stack:
            extensions = stack.enter_context(self._extension_calls()) if watch else []
            result = run_request(self._target, self._device, self._clock, parsed)
        return {
            "result": result.to_json(),
            "extensions": bool(extensions),
            "worker": os.getpid(),
            "calls": self._kernel_calls,
        }

    def differentiable(self, dims: dict[str, int]) -> list[str]:
        """The inputs and parameters for which the candidate has a backward pass."""
        target, reference, clock = self._target, self._reference, self._clock
        clock.enter(Phase.OURS)
        case = ordinary(reference.plan, target.domain, dims)
        modes = dict.fromkeys(case.scalars.keys() & {TRAINING}, reference.plan.training[-1])
        call = build_call(target, replace(case, scalars={**case.scalars, **modes}), self._device)
        clock.enter(Phase.KERNEL)
        trace = Trace(progress=lambda: clock.enter(Phase.KERNEL), compiling=clock.pause)
        try:
            with backend.tracing(trace):
                return gradients.differentiable(reference, target, call)
        except Exception as error:  # Code for inference may refuse tensors that need gradients.
            if reference.plan.backward or is_lost(self._device):
                why = describe(error, self._paths[1])
                raise Unrunnable(f"it fails on inputs that need gradients: {why}") from None
            return []

    def loose(self, dims: dict[str, int]) -> dict[str, Any]:
        """Runs KernelBench's own check."""
        return self._compare(loose.TorchComparison.kernelbench_tolerance, dims)

    def gross(self, dims: dict[str, int]) -> dict[str, Any]:
        return self._compare(loose.TorchComparison.require_no_gross_error, dims)

    def _compare(self, check: Callable[..., float | None], dims: dict[str, int]) -> dict[str, Any]:
        given = self._reference, self._candidate(), dims, self._device, self._clock
        gap, why = None, ""
        try:
            with fuzzkerns_code(self._device):
                try:
                    gap = check(loose.TorchComparison(*given))
                except loose.Failed as failure:
                    why = str(failure)[:500]
        except HarnessError:
            raise
        except Exception as error:  # The reference's, or the device's.
            if is_out_of_memory(error):
                raise Unrunnable("out of memory") from None
            raise Unrunnable(describe(error, self._paths[0])[:500]) from None
        if not (lost := is_lost(self._device)) and self._device != "cpu":
            torch.cuda.empty_cache()
        return {"gap": gap, "why": why, "lost": lost}

    def adopt(self, plan: dict[str, Any] | None) -> None:
        """Builds the target anew if the plan has changed."""
        if plan and plan != self._plan:
            self._reference = Reference(self._task, Plan.from_json(plan))
            self._clock.enter(Phase.COMPILING)
            target = pair_target("audit", self._reference, self._candidate, str(self._harness))

            @functools.wraps(target.kernel)
            def counted(**inputs: Any) -> Any:
                self._kernel_calls += 1
                return target.kernel(**inputs)

            self._target, self._plan = replace(target, kernel=counted), plan

    @contextlib.contextmanager
    def _blaming(self, file: object, kinds: Any = (Exception, SystemExit)) -> Iterator[None]:
        """Runs the user's code against the timeout, and makes its errors `file`'s HarnessError."""
        self._clock.enter(Phase.KERNEL)
        try:
            with fuzzkerns_code():
                yield
        except HarnessError:
            raise
        except kinds as error:
            if is_out_of_memory(error):
                raise Unrunnable(f"out of memory in {file}") from None
            if isinstance(cause := backend.explain(error), Unrunnable):
                raise cause from None
            if self._device == "cpu" and "CUDA_HOME" in str(error):
                raise Unrunnable(f"the kernel's library needs a GPU ({error})") from None
            raise HarnessError(describe(error, file)[:4000]) from None

    @contextlib.contextmanager
    def _extension_calls(self) -> Iterator[list[str]]:
        """Lists the compiled functions and operators, not torch's, that the candidate calls."""
        calls = [
            name for name in ["tvm_ffi"] if name in sys.modules
        ]  # A profiler misses its calls.

        def note(frame: Any, event: str, called: Any) -> None:
            caller = frame if event == "c_call" else frame.f_back
            if caller is None or not _is_candidates(caller):
                return
            if event == "c_call":
                module = getattr(called, "__module__", None) or "builtins"
                if module.partition(".")[0] not in LIBRARIES:
                    calls.append(module)
            elif event == "call" and frame.f_globals.get("__name__") == "torch._ops":
                operator = str(frame.f_locals.get("self", "aten"))
                if frame.f_code.co_name == "__call__" and not operator.startswith("aten"):
                    calls.append(operator)

        sys.setprofile(note)
        try:
            yield calls
        finally:
            sys.setprofile(None)


def _is_candidates(frame: Any) -> bool:
    """Whether the frame runs the candidate's code, or calls its entry point."""
    module = frame.f_globals.get("__name__", "")
    return module.startswith(("fuzzkern_candidate", "fuzzkern.audit.formats."))


_session = functools.cache(Session)
