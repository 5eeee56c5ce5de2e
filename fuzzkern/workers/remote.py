"""Workers on a Ray cluster: a `NodeAgent` actor for each GPU, or for each node without one."""

from __future__ import annotations

import contextlib
import logging
import math
import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fuzzkern.errors import HarnessError, UsageError
from fuzzkern.harness.sources import Source
from fuzzkern.runtime.channel import Message
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.launcher import Interrupted, MachineTrouble
from fuzzkern.workers.logs import MAX_LOG_BYTES
from fuzzkern.workers.node_agent import NodeAgent
from fuzzkern.workers.settings import Limits

_CONNECT_SECONDS = 5.0
_START_SECONDS = 120.0
_ANSWER_SECONDS = 45.0
"""For a call that takes a moment. A node that is cut off does not say so."""
_THREADS = 128


@dataclass
class RemoteLauncher:
    actor: Any
    device: str
    name: str

    @property
    def plain(self) -> RemoteLauncher:
        return self

    def specialised(self, source: Source) -> RemoteLauncher:
        return self  # The `NodeAgent` does this itself.

    def worker(self, source: Source, limits: Limits, log: Path | None) -> RemoteWorker:
        return RemoteWorker(self.actor, source, limits, log)


@dataclass
class _Status:
    counts: Counter[str] = field(default_factory=Counter)
    slowest: float = 0.0


class RemoteWorker:
    """A proxy for a `processes.Worker` on another node. Raises MachineTrouble if that is lost."""

    def __init__(self, actor: Any, source: Source, limits: Limits, log: Path | None) -> None:
        self._actor, self._source, self._limits, self._log = actor, source, limits, log
        self._key, self._has_ended, self._is_lost = uuid.uuid4().hex, False, False
        self.status, self.is_worn = _Status(), False

    def load(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        self._wait(self._actor.hello.remote(), interrupted, _START_SECONDS)
        call = self._actor.load.remote(self._key, self._source, self._limits)
        self._unpack(self._wait(call, interrupted, math.inf))

    def send(self, kind: str, **fields: Any) -> None:
        self._unpack(self._wait(self._actor.send.remote(self._key, kind, fields)))

    def receive(
        self,
        interrupted: Callable[[], bool] = lambda: False,
        timeout: Callable[[], float] | None = None,
    ) -> Message:
        while not interrupted():
            allowed = timeout() if timeout else self._limits.timeout
            if message := self._unpack(self._wait(self._actor.receive.remote(self._key, allowed))):
                return message
        raise Interrupted

    def drain(self) -> list[Message]:
        if self._has_ended:
            return []
        self._has_ended, call = True, self._actor.end.remote(self._key)
        try:
            answer = {} if self._is_lost else self._wait(call)
        except (MachineTrouble, UsageError):
            return []
        if self._log and answer.get("printed"):
            is_full = self._log.exists() and self._log.stat().st_size > MAX_LOG_BYTES
            with self._log.open("w" if is_full else "a", encoding="utf-8") as log:
                log.write(answer["printed"])
        return self._unpack(answer) or []

    def close(self) -> None:
        self.drain()

    def _wait(
        self,
        call: Any,
        interrupted: Callable[[], bool] = lambda: False,
        seconds: float = _ANSWER_SECONDS,
    ) -> Any:
        try:
            return _result(call, interrupted, seconds)
        except (MachineTrouble, Interrupted):
            self._is_lost = True  # So that closing does not wait for it.
            raise

    def _unpack(self, answer: Message) -> Any:
        if "counts" in answer:
            self.status = _Status(Counter(answer["counts"]), answer["slowest"])
            self.is_worn = answer["is_worn"]
        if "death" in answer:
            raise Death(**answer["death"])
        if "broken" in answer:
            raise HarnessError(answer["broken"])
        if "trouble" in answer:
            raise MachineTrouble(answer["trouble"])
        return answer.get("value")


def _result(call: Any, interrupted: Callable[[], bool], seconds: float) -> Any:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        try:
            return ray.get(call, timeout=0.5)
        except ray.exceptions.GetTimeoutError:
            if interrupted():
                raise Interrupted from None
        except ray.exceptions.RayTaskError as error:
            raise MachineTrouble(f"workers cannot start there: {error.cause}") from None
        except ray.exceptions.ActorDiedError as error:
            raise MachineTrouble(f"it is lost: {str(error).strip().splitlines()[-1]}") from None
        except ray.exceptions.RayError:
            raise MachineTrouble("its node is lost") from None
    raise MachineTrouble(f"it gave no answer in {seconds:.0f} s; is it in use, or gone?")


@contextlib.contextmanager
def connect(address: str, device: str) -> Iterator[tuple[list[RemoteLauncher], int]]:
    """Yields a launcher for each cluster device, a ready one first, and the cores for one."""
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"with --ray, --device is auto, cpu or cuda, and not {device}")
    _join(address)
    try:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        on_gpus = device != "cpu" and any(node["Resources"].get("GPU") for node in nodes)
        if device == "cuda" and not on_gpus:
            raise UsageError(f"the Ray cluster at {address} has no GPU")
        launchers, cores = [], []
        for node in nodes:
            cpus = int(node["Resources"].get("CPU", 0))
            count = int(node["Resources"].get("GPU", 0)) if on_gpus else int(cpus > 0)
            launchers += [_launcher(node, index, on_gpus) for index in range(count)]
            cores += [cpus // count] if count else []
        yield _ready_first(launchers, address), min(cores)
    finally:
        ray.shutdown()


def _join(address: str) -> None:
    """Connects to the cluster. Checks the address first: Ray retries a wrong one for minutes."""
    try:
        if address != "auto":
            parts = urlsplit(address if "//" in address else f"//{address}")
            if not (parts.hostname and parts.port):
                raise ValueError("give HOST:PORT, or auto")
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
            if parts.scheme != "ray" and not _runs_a_node(parts.port):  # Ray Client needs none.
                raise ValueError(
                    "this machine is not one of its nodes, and Ray's driver must be on one."
                    " Run fuzzkern on a node, or make this machine one with"
                    f" `ray start --address={address} --num-cpus=0 --num-gpus=0`"
                )
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot join a Ray cluster at {address}: {error}") from None


def _runs_a_node(port: int) -> bool:
    """Whether a raylet here has a head with this port. The head's host may go by many names."""
    commands = (process.info["cmdline"] or [""] for process in psutil.process_iter(["cmdline"]))
    return any(
        argument.startswith("--gcs-address=") and argument.endswith(f":{port}")
        for command in commands
        if "raylet" in Path(command[0]).name
        for argument in command
    )


def _launcher(node: dict[str, Any], index: int, on_gpu: bool) -> RemoteLauncher:
    """Starts an actor on the node. If that is lost, Ray restarts it wherever there is room."""
    device = "cuda" if on_gpu else "cpu"
    actor = ray.remote(NodeAgent).options(
        num_gpus=int(on_gpu),
        num_cpus=0 if on_gpu else int(node["Resources"]["CPU"]),
        max_concurrency=_THREADS,
        max_restarts=-1,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
    )
    name = (
        f"{node['NodeManagerHostname']}/{node['NodeID'][:6]}/{f'gpu{index}' if on_gpu else 'cpu'}"
    )
    return RemoteLauncher(actor.remote(device), device, name)


def _ready_first(launchers: list[RemoteLauncher], address: str) -> list[RemoteLauncher]:
    calls = {launcher.actor.hello.remote(): launcher for launcher in launchers}
    trouble = "it has no node with a core"
    while calls:
        ready, _ = ray.wait(list(calls), timeout=_START_SECONDS)
        if not ready:
            trouble = f"none of its devices came free in {_START_SECONDS:.0f} s"
            break
        first = calls.pop(ready[0])
        try:
            _result(ready[0], lambda: False, _ANSWER_SECONDS)
            return [first, *(launcher for launcher in launchers if launcher is not first)]
        except MachineTrouble as error:
            trouble = f"{first.name}: {error}"
    raise UsageError(f"cannot use the Ray cluster at {address}: {trouble}")
