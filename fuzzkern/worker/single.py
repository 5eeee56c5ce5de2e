"""Examines one call made of the user's own tensors, in a child that may crash or hang."""

from __future__ import annotations

import faulthandler
import json
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import torch

from fuzzkern.errors import UsageError
from fuzzkern.execution import devices
from fuzzkern.execution.call import Call, Operand
from fuzzkern.execution.clock import Clock, Phase, pause_during_imports
from fuzzkern.execution.trace import Unrunnable
from fuzzkern.oracle.examine import Options, examine
from fuzzkern.spec.dtypes import dtype_name
from fuzzkern.spec.inputs import ChoiceInput, TensorInput
from fuzzkern.spec.target import Target
from fuzzkern.triage.symptoms import family


@dataclass(frozen=True)
class Request:
    inputs: Mapping[str, Any]
    upstream: Sequence[torch.Tensor | None]
    device: str
    config: int
    only: str | None
    tries: int
    timeout: float


class _Alarm(Clock):
    """Prints where the kernel is, and ends the process, once it has run too long."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._phase = timeout, Phase.IDLE

    def enter(self, phase: Phase) -> None:
        self._phase = phase
        self.pause(phase != Phase.KERNEL)

    def pause(self, paused: bool) -> None:
        faulthandler.cancel_dump_traceback_later()
        if not paused and self._phase == Phase.KERNEL:
            faulthandler.dump_traceback_later(self._timeout, exit=True, file=2)


def examine_apart(find: Callable[[], Target], request: Request) -> list[str]:
    """One line for each violation."""
    if torch.cuda.is_initialized():  # A CUDA context does not survive a fork.
        return _problems(find(), request, Clock())

    def child(pipe: Connection) -> None:
        try:
            faulthandler.enable(file=2)
            devices.activate(request.device)
            pause_during_imports(alarm := _Alarm(request.timeout))
            answer: dict[str, Any] = {"problems": _problems(find(), request, alarm)}
        except UsageError as error:
            answer = {"error": str(error)}
        pipe.send_bytes(json.dumps(answer).encode())

    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, args=(theirs,))
    process.start()
    theirs.close()
    try:
        answer = json.loads(ours.recv_bytes())
    except EOFError:
        process.join()
        return [f"RUN-01 or RUN-02: the call crashed, exited or hung (status {process.exitcode})"]
    process.join()
    if "error" in answer:
        raise UsageError(answer["error"])
    return answer["problems"]


def _problems(target: Target, request: Request, clock: Clock) -> list[str]:
    call = call_of(target, request)
    for attempt in range(request.tries):
        try:
            verdict = examine(target, replace(call, seed=attempt), Options(clock=clock))
        except Unrunnable as reason:
            raise UsageError(f"this call cannot be judged here: {reason}") from None
        if verdict.outcome == "invalid":
            raise UsageError(f"this call is not valid: {verdict.note}")
        # A crash hides whatever was asked about, so it is no pass.
        wanted = (
            own
            for own in verdict.violations
            if request.only in (None, family(own)) or own.gate == "RUN-01"
        )
        if problems := [f"{own.gate}:{own.kind} {own.message}" for own in wanted]:
            return problems
    return []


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

    def upstream(position: int, shape: tuple[int, ...], own_dtype: torch.dtype) -> Operand | None:
        if not request.upstream:
            return operand(torch.ones(shape, dtype=own_dtype))
        given = request.upstream[position] if position < len(request.upstream) else None
        return None if given is None else operand(given.to(own_dtype))

    return Call(arguments, dtype, request.device, tuple(grad), upstream, request.config)
