"""The devices that a run uses, and their health."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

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


class ManagedDevice:
    """One device on one machine."""

    def __init__(self, home: WorkerLauncher) -> None:
        self.home, self.name = home.plain, home.name
        self.trouble = ""
        """Why it is out of use; empty while it is well."""
        self.refused: dict[str, str] = {}
        """Targets that cannot run here, and why."""
        self._placed: dict[str, TargetInfo] = {}
        self._checking, self._checked = threading.Lock(), 0.0

    def place(self, target: TargetInfo, interrupted: Callable[[], bool]) -> TargetInfo | None:
        """The target as this site has it; None if it cannot run here."""
        if target.zygote.name == self.name:
            return target
        if target.name not in self._placed and target.name not in self.refused:
            first = target.zygote
            home = first.on(self.home.device) if isinstance(first, Zygote) else self.home
            try:
                (own,) = describe(home, target.source, False, interrupted)
            except UsageError as error:
                self.require_health(interrupted)
                self.refused[target.name] = str(error)
                return None
            if own.environment.get("kernel") == target.environment.get("kernel"):
                self._placed[target.name] = own
            else:
                self.refused[target.name] = f"its source there differs from that on {first.name}"
        return self._placed.get(target.name)

    def vouch(self, replayer: WorkerExecutor) -> None:
        """Raises MachineTrouble unless what the replayer has just seen can be believed."""
        # When time runs out, a confirmed finding is worth more than this check.
        with contextlib.suppress(OutOfTime, Interrupted):
            with contextlib.suppress(Death, UsageError):
                if not replayer.job(_CANARY):
                    return
            replayer.close()  # The kernel may have spoilt its own worker, so a clean one decides.
            self.require_health(replayer.is_late, replayer.log)

    def require_health(self, interrupted: Callable[[], bool], log: Path | None = None) -> None:
        """Runs the canary in a worker that no harness has touched."""

        def attempt() -> str:
            with contextlib.closing(self.home.worker(_HARMLESS, Limits(), log)) as worker:
                worker.load(interrupted)
                worker.send("job", function=_CANARY, arguments={})
                return worker.receive(interrupted)["value"]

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
        """A site that is out of use is tried again now and then."""
        due = time.monotonic() - self._checked > _RETRY_SECONDS and not self._checking.locked()
        if self.trouble and due:
            with contextlib.suppress(MachineTrouble, Interrupted):
                self.require_health(interrupted)
        return not self.trouble


def likest(
    sites: Sequence[ManagedDevice],
    target: TargetInfo,
    gpu: str | None,
    interrupted: Callable[[], bool],
) -> tuple[ManagedDevice, TargetInfo] | None:
    """The first well site that has this model of GPU, or else the first that can run the target."""
    other = None
    for site in sites:
        try:
            if site.trouble or not (placed := site.place(target, interrupted)):
                continue
        except MachineTrouble as trouble:
            site.report(trouble)
            continue
        if placed.environment.get("gpu") == gpu:
            return site, placed
        other = other or (site, placed)
    return other
