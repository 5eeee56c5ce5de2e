"""The one way to run a case. Requests and results are plain data, and can cross a process."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from enum import StrEnum
from typing import Any, Protocol

from fuzzkern.model.builds import MissingBuild
from fuzzkern.model.case import Case
from fuzzkern.model.trace import BadAccess, KernelId, Launch, Mode, Overrun
from fuzzkern.model.verdict import Verdict

ANY_ERROR = 1e-30
"""As `gross`, it spares every witness."""


class OutOfTime(Exception):
    """The executor's deadline has passed."""


class Effort(StrEnum):
    SEARCH = "search"
    """The oracle takes short cuts, and a kernel that is known to hang times out early."""
    CONFIRM = "confirm"
    """The full judgement. Every finding comes from this."""


class When(StrEnum):
    NEVER = "never"
    IF_NEW = "if new"
    """If the case reached a feature that no earlier case had."""
    ALWAYS = "always"


@dataclass(frozen=True, kw_only=True)
class ExecOptions:
    """How to run a call of the kernel. The defaults are the most thorough."""

    effort: Effort = Effort.CONFIRM
    repeats: When = When.ALWAYS
    """When a call that looks right is run again. One that looks wrong always is."""
    witnesses: When = When.ALWAYS
    """When a result that is only roughly right gets witnesses, at `Effort.SEARCH`."""
    precision: str | None = None
    """Replaces the target's declared precision."""
    cost_limit: float = math.inf
    """In estimated microseconds. A costlier case comes back invalid."""
    may_compile: bool = True
    """If not, a case that needs the compiler comes back with `needs_compile` set."""
    blocking: bool = False
    """Wait for each Triton launch, to learn which one faults the device."""
    profiled: bool = False
    """Take features from the names and shapes of GPU launches."""
    remarks: bool = False
    """Look for NaN and Inf that the reference makes from finite inputs."""
    facts: bool = False
    """Fill in the result's `facts` and `lines`."""
    branches: bool = False
    """Add the launcher's Python branches to those `lines`, which slows every Python call."""
    scales: bool = False
    """Fill in `Verdict.scales`."""
    probes: bool = True
    """If not, no launch is instrumented, and so on a GPU nothing stops a stray access."""
    gross: float = 0.0
    """For shrinking a gross error. An element that errs by this share of its result's largest is
    wrong with no witness and no repeat, and on a GPU no launch is instrumented."""


@dataclass(frozen=True)
class ExecRequest(ExecOptions):
    """A case and how to run it. The last three fields need an executor that owns a worker."""

    case: Case
    fresh_process: bool = False
    """Run in a process in which the kernel has not run yet."""
    arch: bool = False
    """Also compile its kernels for the run's `--arch`, which can take seconds."""
    contract: str = ""
    """An earlier contract to judge by, in place of the harness's; see harness/contract.py."""

    def in_process(self, case: Case) -> ExecRequest:
        """Returns what a worker runs for `case`, once it has seen to those three fields."""
        return replace(self, case=case, fresh_process=False, arch=False, contract="")

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"case": self.case.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> ExecRequest:
        whens = {name: When(data[name]) for name in ("repeats", "witnesses")}
        typed = {"case": Case.from_json(data["case"]), "effort": Effort(data["effort"])}
        return cls(**{**data, **whens, **typed})


@dataclass(frozen=True)
class ExecResult:
    verdict: Verdict
    features: frozenset[str] = frozenset()
    """What the first run reached inside its kernels."""
    launches: tuple[Launch, ...] = ()
    """Those of the first run. Their kernels' handles do not cross a process."""
    needs_compile: str | None = None
    """The specialisation that `may_compile` kept from being compiled. The verdict is invalid."""
    starved: bool = False
    """The case was not judged because memory ran out, or a write was refused."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Measured on the inputs; see executors/measurement.py."""
    lines: Sequence[Sequence[Any]] = field(default_factory=list)
    """File, line, state and source of each branch, loop and mask that the first run reached."""
    builds: Sequence[MissingBuild] = field(default_factory=list)
    """With `needs_compile`: what a compile worker can be sent."""
    used_tf32: bool = False
    """As in the first run's `Trace`."""

    def to_json(self) -> dict[str, Any]:
        verdict, launches = self.verdict.to_json(), [*map(_launch_json, self.launches)]
        return vars(self) | {"verdict": verdict, "features": [*self.features], "launches": launches}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> ExecResult:
        verdict, features = Verdict.from_json(data["verdict"]), frozenset(data["features"])
        launches = tuple(map(_launch_from_json, data["launches"]))
        return cls(**{**data, "verdict": verdict, "features": features, "launches": launches})


def _launch_json(launch: Launch) -> dict[str, Any]:
    kernel = launch.kernel.backend, launch.kernel.name
    parts = {name: vars(part) for name, part in vars(launch).items() if is_dataclass(part)}
    plain = {"kernel": kernel, "mode": launch.mode.value, "features": [*launch.features]}
    return vars(launch) | parts | plain


def _launch_from_json(data: Mapping[str, Any]) -> Launch:
    bad, overrun = data["bad_access"], data["overrun"]
    return Launch(
        KernelId(*data["kernel"]),
        Mode(data["mode"]),
        frozenset(data["features"]),
        bad and BadAccess(**bad | {"program": tuple(bad["program"])}),
        overrun and Overrun(**overrun),
        data["note"],
        data["count"],
    )


class Executor(Protocol):
    count: int
    """Requests run so far."""

    def run(self, requests: Sequence[ExecRequest]) -> list[ExecResult]:
        """Returns a result for each request, in order. Raises OutOfTime if it has a deadline."""


def verdict_of(executor: Executor, request: ExecRequest) -> Verdict:
    """Runs one request, and returns its verdict."""
    return executor.run([request])[0].verdict
