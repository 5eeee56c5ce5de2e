"""The devices that a run uses, and their health."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fuzzkern.errors import InternalError, UsageError
from fuzzkern.harness.sources import Source
from fuzzkern.model.executor import OutOfTime
from fuzzkern.workers.catalogue import TargetInfo, describe
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.launcher import MachineTrouble, WorkerLauncher
from fuzzkern.workers.processes import Interrupted
from fuzzkern.workers.restarts import despite_kills
from fuzzkern.workers.settings import Limits
from fuzzkern.workers.zygotes import Zygote

_CANARY = "fuzzkern.workers.canary:check"
_HARMLESS = Source("demo_softmax")
"""A worker needs some harness to load. The canary does not run it."""
_RETRY_SECONDS = 5.0


def run_job(
    launcher: WorkerLauncher,
    harness: Source,
    function: str,
    interrupted: Callable[[], bool] = lambda: False,
    log: Path | None = None,
) -> Any:
    """Calls `module:function` in a new worker, and returns its result."""
    with contextlib.closing(launcher.worker(harness, Limits(), log)) as worker:
        worker.load(interrupted)
        worker.send("job", function=function, arguments={})
        return worker.receive(interrupted)["value"]


class ManagedDevice:
    """One device on one machine."""

    def __init__(self, launcher: WorkerLauncher) -> None:
        self.launcher, self.name = launcher.plain, launcher.name
        self.trouble = ""
        """Why it is out of use; empty while it is healthy."""
        self.refused: dict[str, str] = {}
        """Targets that cannot run here, and why."""
        self._loaded: dict[str, TargetInfo] = {}
        self._checking, self._checked = threading.Lock(), 0.0

    def load_target(self, target: TargetInfo, interrupted: Callable[[], bool]) -> TargetInfo | None:
        """Returns the target as loaded on this device, or None if it cannot run here."""
        if target.zygote.name == self.name:
            return target
        if target.name not in self._loaded and target.name not in self.refused:
            first = target.zygote
            here = first.on(self.launcher.device) if isinstance(first, Zygote) else self.launcher
            try:
                (loaded,) = describe(here, target.source, False, interrupted)
            except UsageError as error:
                self.require_health(interrupted)
                self.refused[target.name] = str(error)
                return None
            if loaded.environment.get("kernel") == target.environment.get("kernel"):
                self._loaded[target.name] = loaded
            else:
                self.refused[target.name] = f"its source there differs from that on {first.name}"
        return self._loaded.get(target.name)

    def check_health(self, executor: WorkerExecutor) -> None:
        """Runs known-good work. Raises MachineTrouble if it also fails in a clean worker."""
        # When time runs out, a confirmed finding is worth more than this check.
        with contextlib.suppress(OutOfTime, Interrupted):
            with contextlib.suppress(Death, UsageError):
                if not executor.job(_CANARY):
                    return
            executor.close()  # The kernel may have corrupted its worker, so a clean one decides.
            self.require_health(executor.is_late, executor.log)

    def require_health(self, interrupted: Callable[[], bool], log: Path | None = None) -> None:
        """Runs known-good work in a new worker. Raises MachineTrouble if it fails."""
        attempt = partial(run_job, self.launcher, _HARMLESS, _CANARY, interrupted, log)
        with self._checking:
            try:
                trouble = despite_kills(attempt, interrupted)
            except MachineTrouble as error:
                trouble = str(error)
            except (Death, UsageError, InternalError, OSError) as error:
                trouble = f"a worker with no kernel in it fails: {error}"
            self.report(trouble)
        if trouble:
            raise MachineTrouble(trouble)

    def report(self, trouble: object) -> None:
        self.trouble, self._checked = str(trouble), time.monotonic()

    def is_usable(self, interrupted: Callable[[], bool]) -> bool:
        """Returns whether the device is healthy. A faulty one is checked again now and then."""
        due = time.monotonic() - self._checked > _RETRY_SECONDS and not self._checking.locked()
        if self.trouble and due:
            with contextlib.suppress(MachineTrouble, Interrupted):
                self.require_health(interrupted)
        return not self.trouble


def choose_device(
    devices: Sequence[ManagedDevice],
    target: TargetInfo,
    gpu: str | None,
    interrupted: Callable[[], bool],
) -> tuple[ManagedDevice, TargetInfo] | None:
    """Returns a healthy device that can run the target, of the model `gpu` if there is one."""
    fallback = None
    for device in devices:
        try:
            if device.trouble or not (loaded := device.load_target(target, interrupted)):
                continue
        except MachineTrouble as trouble:
            device.report(trouble)
            continue
        if loaded.environment.get("gpu") == gpu:
            return device, loaded
        fallback = fallback or (device, loaded)
    return fallback
