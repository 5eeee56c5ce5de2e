"""Asks a worker which targets a harness holds, so that the supervisor need not import it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from fuzzkern.engine.deaths import Death
from fuzzkern.engine.homes import Home
from fuzzkern.engine.settings import Limits
from fuzzkern.errors import HarnessError, UsageError
from fuzzkern.spec.domain import Domain
from fuzzkern.spec.sources import Source

_ATTEMPTS = 3
_MOST_AT_ONCE = 8


@dataclass(frozen=True)
class TargetInfo:
    name: str
    source: Source
    summary: str
    domain: Domain
    waive: Mapping[str, str]
    environment: dict[str, str]
    zygote: Home
    """Where its workers come from."""


def describe(
    zygote: Home,
    source: Source,
    check: bool = True,
    interrupted: Callable[[], bool] = lambda: False,
) -> list[TargetInfo]:
    """With `check`, a reference that always raises is an error."""
    zygote = zygote.specialised(source)
    for left in reversed(range(_ATTEMPTS)):
        with contextlib.closing(zygote.worker(source, Limits(), None)) as worker:
            try:
                worker.load(interrupted)
                worker.send("describe", check=check)
                described = worker.receive(interrupted)["targets"]
                break
            except Death as death:
                if not (left and death.came_from_outside):
                    where = "on the first run of the reference"
                    raise HarnessError(f"{source}: {where}, {death}") from None
    return [
        TargetInfo(
            own["name"],
            Source(source.location, own["name"]),
            own["summary"],
            Domain.from_json(own["domain"]),
            own["waive"],
            own["environment"],
            zygote,
        )
        for own in described
    ]


def describe_all(
    zygote: Home, sources: Iterable[Source], broken: list[HarnessError] | None = None
) -> list[TargetInfo]:
    """Given the list `broken`, a harness that does not load is left out, and its error added."""

    def attempt(source: Source) -> list[TargetInfo]:
        try:
            return describe(zygote, source, interrupted=is_over.is_set)
        except HarnessError as error:
            if broken is None:
                raise
            broken.append(error)
            return []

    sources, is_over = list(dict.fromkeys(sources)), threading.Event()
    pool = ThreadPoolExecutor(min(len(psutil.Process().cpu_affinity()), _MOST_AT_ONCE))
    try:
        described = [info for own in pool.map(attempt, sources) for info in own]
    finally:
        is_over.set()
        pool.shutdown(wait=False, cancel_futures=True)
    if broken and not described:
        raise broken[0]
    found: dict[str, TargetInfo] = {}
    for info in described:
        earlier = found.setdefault(info.name, info)
        if earlier.environment["harness"] != info.environment["harness"]:
            raise UsageError(
                f"{earlier.source.location} and {info.source.location} both define a target named"
                f" {info.name!r}; give one of them name=..."
            )
    if not found:
        where = ", ".join(map(str, sources))
        raise HarnessError(f"{where}: no target here; decorate the kernel with @fk.target(...)")
    return list(found.values())
