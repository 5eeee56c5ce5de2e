"""A worker's main loop: loads one harness, then answers requests until it is killed."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import pkgutil
import random
import resource
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy.random  # Loaded here, since it would take each worker longer than its first case.
import torch

from fuzzkern.backends import devices
from fuzzkern.backends.fake_gpu import load_harness
from fuzzkern.crossarch import checks
from fuzzkern.crossarch.emulators import Emulator
from fuzzkern.errors import HarnessError, UsageError
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.fuzzer import mutate
from fuzzkern.fuzzer.nominal import nominal_case, unrunnable_size
from fuzzkern.harness.contract import contract_of, under_contract
from fuzzkern.harness.sources import Source
from fuzzkern.harness.target import Target
from fuzzkern.inputs import patterns
from fuzzkern.model.blame import OwnFailure, ReferenceRaised
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Clock, Phase, pause_during_imports
from fuzzkern.model.executor import ExecRequest, ExecResult
from fuzzkern.model.trace import TooCostly, Unrunnable
from fuzzkern.model.verdict import Verdict
from fuzzkern.oracle.noise import Arithmetic
from fuzzkern.oracle.witness import Witnesses
from fuzzkern.runtime import backend, large_memory
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.channel import Channel, Message
from fuzzkern.runtime.grad_mode import allowing_gradients
from fuzzkern.runtime.history import case_statements, fitted
from fuzzkern.runtime.reference.expected import run_reference
from fuzzkern.workers import preparation, signals
from fuzzkern.workers.provenance import provenance
from fuzzkern.workers.search.engines import engine_environment
from fuzzkern.workers.search.start import search
from fuzzkern.workers.shared_status import SharedStatus

_REFERENCE_ATTEMPTS = 500
_REFERENCE_ALLOWANCE = 1e6
_COMPILING_NICENESS = 5
"""The search and triage come first when cores are short."""


def warm_up() -> None:
    """Does the work that every worker would otherwise repeat."""
    torch.set_num_threads(1)
    patterns.random_tables("cpu")
    backend.warm_up()
    # torch imports this on the first backward pass that is given an upstream gradient.
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    importlib.import_module("numpy.ma")  # And NumPy this, on the first set operation.


def serve(
    device: str, loaded: list[Target] | None, channel_descriptor: int, status_descriptor: int
) -> None:
    channel, status = Channel(channel_descriptor), SharedStatus(status_descriptor)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(file=2)
    warnings.simplefilter("ignore", UserWarning)
    # A kernel's own randomness must differ between workers, as it would between real processes.
    torch.default_generator.seed()
    numpy.random.seed()
    pause_during_imports(status)
    try:
        if (message := channel.receive())["kind"] == "prepare":
            if not preparation.prepare(device, channel.connection.poll, message["searches"]):
                # As after a kill from outside, the supervisor starts another, which is unprepared.
                signal.raise_signal(signal.SIGKILL)
            message = channel.receive()
        signals.install()
        source = Source(message["location"], message["name"])
        archs = [arch for arch in message.get("arch", "").split(",") if arch]
        if message.get("uses_device", True):
            devices.activate(device, archs)
        else:
            os.nice(_COMPILING_NICENESS)
        large_memory.state_cap(message.get("large", 0))
        named = [target for target in loaded or () if source.name in (None, target.name)]
        targets = named or load_harness(source)
        emulators = [Emulator(arch, source) for arch in archs]
        channel.send("ready")
        with allowing_gradients(any(target.grad for target in targets)):
            while True:
                _answer(channel.receive(), targets, device, channel, status, emulators)
    except EOFError:
        pass
    except HarnessError as error:
        channel.send("broken", message=str(error))
    except (Exception, OwnFailure):
        traceback.print_exc()
        channel.send("failed", message=traceback.format_exc(limit=-3))
    sys.stdout.flush()
    os._exit(0)


def _answer(
    request: Message,
    targets: list[Target],
    device: str,
    channel: Channel,
    status: SharedStatus,
    emulators: list[Emulator],
) -> None:
    match request["kind"]:
        case "describe":
            backend.self_test()
            for target in targets if request["check"] else ():
                _check_reference(target, device, status)
            channel.send("targets", targets=[_description(each, device) for each in targets])
        case "search":
            search(targets[0], device, channel, status, request, emulators)
        case "replay":
            replay = ExecRequest.from_json(request["request"])
            result = run_request(targets[0], device, status, replay, emulators)
            channel.send("verdict", result=result.to_json())
        case "job":
            job = pkgutil.resolve_name(request["function"])
            arguments = request["arguments"]
            with _memory_for(arguments.get("case"), device, status):
                value = job(targets[0], device, status, **arguments)
            channel.send("result", value=value)
        case "script":
            case, reason = fitted(Case.from_json(request["case"]), targets[0].domain)
            if reason:
                raise HarnessError(f"the harness has changed: {reason}")
            channel.send("script", text=case_statements(targets[0], case, device))


@contextlib.contextmanager
def _memory_for(case: Any, device: str, clock: Clock) -> Iterator[None]:
    """A job on a large case keeps that case's tensors for longer than its run does."""
    if not (isinstance(case, dict) and case.get("tiling") is not None):
        yield
        return
    try:
        with large_memory.held(device, clock):
            yield
    except Unrunnable as reason:
        raise HarnessError(f"its case cannot be run here: {reason}") from None
    finally:
        clock.enter(Phase.IDLE)


def run_request(
    target: Target,
    device: str,
    clock: Clock,
    request: ExecRequest,
    emulators: Sequence[Emulator] = (),
) -> ExecResult:
    """Runs a `WorkerExecutor`'s request, whose case may be older than the harness."""
    if request.contract:
        target = under_contract(target, request.contract)
    case, reason = fitted(request.case, target.domain)
    if reason:
        return ExecResult(Verdict("invalid", note=reason))
    (result,) = InProcessExecutor(target, device, clock).run([request.in_process(case)])
    if not (request.arch and emulators) or case.is_large:
        return result
    answers = checks.ask_all(emulators, target.name, clock, case=case.to_json())
    return replace(result, verdict=checks.combined(result.verdict, answers, target.waive))


def _description(target: Target, device: str) -> dict[str, Any]:
    return {
        "name": target.name,
        "summary": (target.kernel.__doc__ or "").strip().partition("\n")[0],
        "domain": target.domain.to_json(),
        "waive": target.waive,
        "device_bytes": large_memory.total(device),
        "environment": devices.environment(device)
        | engine_environment()
        | provenance(target)
        | {"contract": contract_of(target)},
    }


def _check_reference(target: Target, device: str, status: SharedStatus) -> None:
    """Raises HarnessError if the reference raises on every case, and not only on some."""
    if unrunnable_size(target.domain):
        return  # The supervisor refuses it, and drawing cases would take seconds.
    at, first = mutate.Context(target.domain, random.Random(0)), ""
    case = nominal_case(target.domain)
    for _ in range(_REFERENCE_ATTEMPTS):
        status.enter(Phase.OURS)
        status.post(case.dumps().encode())
        built = is_checking_model = False
        try:
            if target.domain.elements(case.dims) < 2**20:
                call, built = build_call(target, case, device), True
                expected = run_reference(target, call, _REFERENCE_ALLOWANCE)
                if expected.is_idle:
                    problem = "it returns no tensor and updates no input that `inplace` lists"
                    raise ReferenceRaised(f"{target.file}:{target.line}: {problem}")
                if is_checking_model := target.witness is not None:
                    Witnesses(target, call, expected, Arithmetic(), status).check_model()
                return
        except TooCostly:
            return
        except ReferenceRaised as error:
            first = first or str(error)
        except Unrunnable as reason:
            if built:
                return  # It cannot be judged, which the search will say.
            first = first or str(reason)
        except UsageError:
            raise
        except (Exception, OwnFailure):
            if is_checking_model:
                raise
            return  # It is our failure. The search meets it on the same case, and keeps that.
        finally:
            status.enter(Phase.IDLE)
        case = mutate.fresh(at)
    if first:
        raise HarnessError(f"{first} (the reference of {target.name} raises on every case)")
