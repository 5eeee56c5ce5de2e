"""Finds a process in which to run a pair, so that a crash or a hang does not end the caller.

A fork of the caller is best, since it has all that the caller has. Once CUDA has started no fork
can use it, so the pair is copied to a new process. Failing that, it runs in the caller's own.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from fuzzkern.backends import devices
from fuzzkern.backends.triton.aliases import updating_aliases
from fuzzkern.errors import HarnessError, InternalError, UsageError
from fuzzkern.harness.sources import Source
from fuzzkern.harness.target import Target
from fuzzkern.infer import jobs, transport
from fuzzkern.infer.declaration import Declaration
from fuzzkern.infer.pair import PLAIN_SETTINGS, Pair
from fuzzkern.infer.targets import target_of
from fuzzkern.model.blame import OwnFailure
from fuzzkern.model.clock import Clock
from fuzzkern.model.executor import Effort, ExecRequest, ExecResult, OutOfTime
from fuzzkern.runtime import backend
from fuzzkern.runtime.randomness import seeded
from fuzzkern.runtime.reach import reach
from fuzzkern.workers.catalogue import TargetInfo
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.executor import WorkerExecutor, hang_timeout
from fuzzkern.workers.settings import Limits
from fuzzkern.workers.zygotes import Zygote, forked_zygote, start_zygote

_HARNESS = "from fuzzkern.infer.jobs import PLACEHOLDER\n"
_LARGEST_EXAMPLE = 40
"""Bytes of host memory that judging may take for each element of the example."""


class Host(Protocol):
    """An `Executor` for one pair, under a declaration that may change."""

    count: int
    deadline: Any
    is_isolated: bool
    dtypes: list[str | None]
    """Those of the kernel's outputs, in the latest case."""
    multiplies: bool
    """Whether the kernel may have used tensor cores, in any case so far."""

    def declare(self, declaration: Declaration) -> Target: ...
    def run(self, requests: Sequence[ExecRequest]) -> list[ExecResult]: ...
    def try_reference(self, declaration: Declaration, on_host: bool = False) -> dict[str, Any]: ...


class _WorkerHost(WorkerExecutor):
    is_isolated, multiplies = True, False

    def __init__(self, pair: Pair, zygote: Zygote, file: Path, timeout: float) -> None:
        source = Source(str(file.with_name("placeholder.py")), jobs.PLACEHOLDER.name)
        info = TargetInfo(pair.name, source, "", jobs.PLACEHOLDER.domain, {}, {}, zygote)
        elements = sum(x.numel() for x in pair.example.values() if torch.is_tensor(x))
        super().__init__(info, Limits(timeout, Limits.memory + _LARGEST_EXAMPLE * elements), None)
        self._pair, self._file, self._declaration = pair, str(file), ""
        self.dtypes: list[str | None] = []

    def declare(self, declaration: Declaration) -> Target:
        target, self._declaration = target_of(self._pair, declaration), declaration.dumps()
        self.target = replace(self.target, domain=target.domain)
        return target

    def ask(self, job: str, timeout: float = 0, **arguments: Any) -> Any:
        fields = {"function": f"{jobs.__name__}:answer"}
        arguments |= {"file": self._file, "job": job}
        return self._ask("job", timeout or self.limits.timeout, arguments=arguments, **fields)[
            "value"
        ]

    def _send(self, request: ExecRequest) -> ExecResult:
        timeout = self.limits.timeout
        if self._hangs and request.effort is Effort.SEARCH:
            timeout = hang_timeout(self.limits, self._pair.device, self._slowest)
        answer = self.ask("run", timeout, declaration=self._declaration, request=request.to_json())
        self.dtypes, self.multiplies = answer["dtypes"], self.multiplies or answer["multiplies"]
        return ExecResult.from_json(answer["result"])

    def try_reference(self, declaration: Declaration, on_host: bool = False) -> dict[str, Any]:
        try:
            answer = self.ask("try_reference", declaration=declaration.dumps(), on_host=on_host)
        except Death as death:
            if death.how == "failed":
                raise InternalError(death.detail) from None
            return {"error": str(death)}
        if answer.get("device_lost"):
            self.close()
        return answer


class _OwnProcess:
    is_isolated, multiplies = False, False

    def __init__(self, pair: Pair) -> None:
        self._pair, self._jobs, self._declaration = pair, jobs.Jobs(pair), ""
        self.count, self.deadline, self._is_lost = 0, lambda: float("inf"), False
        self.dtypes: list[str | None] = []

    def declare(self, declaration: Declaration) -> Target:
        self._declaration = declaration.dumps()
        return target_of(self._pair, declaration)

    def run(self, requests: Sequence[ExecRequest]) -> list[ExecResult]:
        return [self._run(request) for request in requests]

    def _run(self, request: ExecRequest) -> ExecResult:
        if self._is_lost or time.monotonic() > self.deadline():
            raise OutOfTime
        self.count += 1
        try:
            answer = self._jobs.run(Clock(), self._declaration, request.to_json())
        except UsageError:
            raise
        except (Exception, OwnFailure) as error:
            raise InternalError(traceback.format_exc(limit=-3), request.case.dumps()) from error
        self.dtypes, result = answer["dtypes"], ExecResult.from_json(answer["result"])
        self.multiplies |= answer["multiplies"]
        self._is_lost = result.verdict.device_lost
        return result

    def try_reference(self, declaration: Declaration, on_host: bool = False) -> dict[str, Any]:
        if on_host and self._pair.device != "cpu":  # It might move a bad index to the GPU.
            return {"error": "not tried"}
        return self._jobs.try_reference(Clock(), declaration.dumps(), on_host)


@contextlib.contextmanager
def hosting(pair: Pair, timeout: float, isolate: bool = True) -> Iterator[Host]:
    """Adds to the pair's notes if the kernel has to run in the caller's process."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(PLAIN_SETTINGS.applied(pair.device.partition(":")[0]))
        stack.enter_context(torch.inference_mode(False))
        try:
            host = _worker(pair, timeout, stack) if isolate else None
        except transport.NotTransportable as reason:
            host = None
            pair.notes.append(
                "it ran in the caller's process, which a crash would end: no fork can be used"
                f" here, and the call cannot be copied to a new process ({reason})"
            )
        yield host or _in_own_process(pair, stack)


def _worker(pair: Pair, timeout: float, stack: contextlib.ExitStack) -> Host:
    file = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fuzzkern-"))) / "pair"
    if _can_fork(pair):
        stack.callback(jobs.INHERITED.pop, str(file))
        jobs.INHERITED[str(file)] = jobs.Jobs(pair)
        with _without_strict_determinism():
            zygote = stack.enter_context(forked_zygote([jobs.PLACEHOLDER]))
    else:
        file.write_bytes(transport.pack(pair))
        file.with_name("placeholder.py").write_text(_HARNESS)
        zygote = _new_zygote(pair.device)
    host = _WorkerHost(pair, zygote, file, timeout)
    stack.callback(host.close)
    try:
        host.ask("ready")
    except HarnessError as reason:
        raise transport.NotTransportable(reason) from None
    except Death as death:
        if death.how == "failed":
            raise InternalError(death.detail) from None
        raise transport.NotTransportable(f"while it was loaded, {death}") from None
    return host


def _can_fork(pair: Pair) -> bool:
    if pair.device != "cpu" or devices.driver_started():
        return False
    # Triton fixes its mode at import, and only its interpreter takes tensors on the CPU.
    language = sys.modules.get("triton.language")
    is_compiled = language is not None and type(language.zeros).__name__ == "JITFunction"
    return not (is_compiled and reach(pair.functions).names_triton_kernels)


@functools.cache
def _new_zygote(device: str) -> Zygote:
    """It lasts as long as the caller, since importing torch takes seconds."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(start_zygote(device))


def _in_own_process(pair: Pair, stack: contextlib.ExitStack) -> Host:
    """Until the stack closes, the settings are a worker's. Then they and the generators return."""
    if pair.device == "cpu":
        with updating_aliases():
            devices.prepare("cpu")
    else:
        backend.install(pair.device)
        stack.enter_context(torch.cuda.device(pair.device))
    stack.enter_context(seeded(pair.device, 0))
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
    stack.enter_context(_without_strict_determinism())
    return _OwnProcess(pair)


@contextlib.contextmanager
def _without_strict_determinism() -> Iterator[None]:
    """A kernel still takes its deterministic path, but our own operators are not refused."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_algorithms(enabled, warn_only=True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)
        torch._C._set_deterministic_fill_uninitialized_memory(fills)
