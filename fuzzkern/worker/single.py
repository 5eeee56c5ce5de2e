"""Examines one call made of the user's own tensors, in a child that may crash or hang."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import torch

from fuzzkern.errors import HarnessError, InternalError, UsageError
from fuzzkern.execution import devices
from fuzzkern.execution.blame import OwnFailure
from fuzzkern.execution.call import Call, Operand
from fuzzkern.execution.clock import Clock, Phase, pause_during_imports
from fuzzkern.execution.grad_mode import allowing_gradients
from fuzzkern.execution.history import call_earlier
from fuzzkern.execution.trace import Unrunnable
from fuzzkern.oracle.examine import Options, after_history, examine
from fuzzkern.spec.dtypes import dtype_name
from fuzzkern.spec.inputs import ChoiceInput, TensorInput
from fuzzkern.spec.target import Target
from fuzzkern.triage.symptoms import family, hides_results

_ERRORS: dict[str, Callable[[str], Exception]] = {
    error.__name__: error for error in (HarnessError, UsageError, InternalError)
}
_HISTORY_KEYS = {"inputs", "upstream", "times", "config"}


@dataclass(frozen=True)
class Request:
    inputs: Mapping[str, Any]
    upstream: Sequence[torch.Tensor | None]
    device: str
    config: int
    only: str | None
    tries: int
    timeout: float
    history: Sequence[Mapping[str, Any]] = ()


class _Alarm(Clock):
    """Prints where the kernel is, and ends the process, once it has run too long."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._pauses = timeout, 0
        self.phase = multiprocessing.RawValue("i", Phase.IDLE)
        """Shared with the parent, which reads it if the child dies."""

    def enter(self, phase: Phase) -> None:
        self.phase.value = phase
        self._restart()

    def pause(self, paused: bool) -> None:
        self._pauses = max(self._pauses + (1 if paused else -1), 0)
        self._restart()

    def _restart(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        if not self._pauses and self.phase.value == Phase.KERNEL:
            faulthandler.dump_traceback_later(self._timeout, exit=True, file=2)


def examine_apart(find: Callable[[], Target], request: Request) -> list[str]:
    """One line for each violation. Raises UsageError for a call that cannot be judged."""
    if devices.driver_started():  # A fork could not use the GPU.
        with _as_in_a_worker(request.device):
            return _problems(find(), request, Clock())
    alarm = _Alarm(request.timeout)

    def child(pipe: Connection) -> None:
        try:
            faulthandler.enable(file=2)
            devices.activate(request.device)
            pause_during_imports(alarm)
            answer: dict[str, Any] = {"problems": _problems(find(), request, alarm)}
        except InternalError as error:
            answer = {"error": "InternalError", "message": error.detail}
        except UsageError as error:
            answer = {"error": type(error).__name__, "message": str(error)}
        pipe.send_bytes(json.dumps(answer).encode())

    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, args=(theirs,))
    process.start()
    theirs.close()
    try:
        answer = json.loads(ours.recv_bytes())
    except EOFError:
        process.join()
        status = f"(status {process.exitcode})"
        if alarm.phase.value != Phase.KERNEL:
            raise UsageError(
                f"this call cannot be judged: its process ended outside the kernel {status}"
            ) from None
        return [f"RUN-01 or RUN-02: the call crashed, exited or hung {status}"]
    process.join()
    if "error" in answer:
        raise _ERRORS.get(answer["error"], UsageError)(answer["message"])
    return answer["problems"]


@contextlib.contextmanager
def _as_in_a_worker(device: str) -> Iterator[None]:
    """The settings that a worker has, for the length of the block."""
    on_device = contextlib.nullcontext() if device == "cpu" else torch.cuda.device(device)
    with on_device, torch.autograd.set_multithreading_enabled(False):
        yield


def _problems(target: Target, request: Request, clock: Clock) -> list[str]:
    call, history = call_of(target, request), _history(target, request)
    wants_gradients = any(each.grad for each in (call, *(earlier for earlier, _ in history)))
    options = after_history(Options(clock=clock)) if history else Options(clock=clock)
    with _own_failures(), allowing_gradients(wants_gradients):
        for earlier, times in history:
            call_earlier(target, earlier, times, clock)
        for attempt in range(request.tries):
            verdict = examine(target, replace(call, seed=attempt), options)
            verdict = verdict.after_calls(sum(times for _, times in history))
            if verdict.outcome == "invalid":
                raise UsageError(f"this call is not valid: {verdict.note}")
            if verdict.outcome in ("undecidable", "unsettled"):
                raise UsageError(f"this call cannot be judged: {verdict.note}")
            wanted = (
                violation
                for violation in verdict.violations
                if request.only in (None, family(violation)) or hides_results(violation)
            )
            if problems := [f"{v.gate}:{v.kind} {v.message}" for v in wanted]:
                return problems
    all_outputs_used = all(given is not None for given in request.upstream)
    declared = [name for name in call.grad if name in target.grad]
    if declared and all_outputs_used and verdict.outcome == "judged" and not call.gradients:
        raise UsageError(
            f"this call cannot be judged: the reference gives {declared[0]} no gradient"
        )
    return []


@contextlib.contextmanager
def _own_failures() -> Iterator[None]:
    try:
        yield
    except Unrunnable as reason:
        raise UsageError(f"this call cannot be judged here: {reason}") from None
    except UsageError:
        raise
    except (Exception, OwnFailure) as error:
        raise InternalError(traceback.format_exc(limit=-3)) from error


def _history(target: Target, request: Request) -> list[tuple[Call, int]]:
    calls = []
    for earlier in request.history:
        if not (isinstance(earlier, Mapping) and {"inputs"} <= earlier.keys() <= _HISTORY_KEYS):
            raise UsageError(
                "each call in `history` is a dict with `inputs`, and perhaps `upstream`, `times`"
                " and `config`"
            )
        given = {"upstream": (), "config": 0, **earlier}
        times = given.pop("times", 1)
        calls.append((call_of(target, replace(request, **given)), times))
    return calls


def call_of(target: Target, request: Request) -> Call:
    if set(request.inputs) != set(target.inputs):
        raise UsageError(f"{target.name} takes {', '.join(target.inputs)}")

    def operand(tensor: torch.Tensor) -> Operand:
        own = Operand.like(tensor)
        return replace(own, values=own.values.to(request.device))

    operands: dict[int, Operand] = {}
    arguments, grad, dtype = dict(request.inputs), [], target.domain.dtypes[0]
    for name, given in request.inputs.items():
        spec = target.inputs[name]
        if isinstance(spec, ChoiceInput) and (position := spec.position(given)) is not None:
            arguments[name] = spec.values[position]
        elif isinstance(given, torch.Tensor):
            grad += [name] * (given.requires_grad and id(given) not in operands)
            arguments[name] = operands.setdefault(id(given), operand(given))
            if isinstance(spec, TensorInput) and spec.dtype is None:
                dtype = dtype_name(given.dtype)

    if not grad and any(given is not None for given in request.upstream):
        first_names = {arguments[n]: n for n in reversed(target.grad) if arguments[n] is not None}
        if not (grad := [name for name in target.grad if name in first_names.values()]):
            raise UsageError("`upstream` is given, but no input requires a gradient")

    def upstream(position: int, shape: tuple[int, ...], own_dtype: torch.dtype) -> Operand | None:
        if not request.upstream:
            return operand(torch.ones(shape, dtype=own_dtype))
        given = request.upstream[position] if position < len(request.upstream) else None
        return None if given is None else operand(given.to(own_dtype))

    return Call(arguments, dtype, request.device, tuple(grad), upstream, request.config)
