"""Asks a worker which targets a harness holds, so that the supervisor need not import it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fuzzkern.engine.deaths import Death
from fuzzkern.engine.processes import Worker
from fuzzkern.engine.settings import Limits
from fuzzkern.engine.zygotes import Zygote
from fuzzkern.errors import HarnessError, UsageError
from fuzzkern.spec.domain import Domain
from fuzzkern.spec.sources import Source


@dataclass(frozen=True)
class TargetInfo:
    name: str
    source: Source
    summary: str
    domain: Domain
    waive: Mapping[str, str]
    environment: dict[str, str]
    zygote: Zygote
    """Where its workers come from."""


def describe(zygote: Zygote, source: Source, check: bool = True) -> list[TargetInfo]:
    """With `check`, a reference that always raises is an error."""
    zygote = zygote.specialised(source)
    with contextlib.closing(Worker(zygote, source, Limits(), None)) as worker:
        worker.load()
        worker.send("describe", check=check)
        try:
            described = worker.receive()["targets"]
        except Death as death:
            raise HarnessError(f"{source}: on the first run of the reference, {death}") from None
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


def describe_all(zygote: Zygote, sources: Iterable[Source]) -> list[TargetInfo]:
    found: dict[str, TargetInfo] = {}
    sources = list(dict.fromkeys(sources))
    for info in (info for source in sources for info in describe(zygote, source)):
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
