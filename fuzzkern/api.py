"""Python calls that mirror the commands. Each imports what it needs only when it is called."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fuzzkern.errors import UsageError
from fuzzkern.spec.sources import Source, resolve
from fuzzkern.spec.target import Target

if TYPE_CHECKING:
    from fuzzkern.engine.verification import Verification


def verify(
    target: Target | str | os.PathLike[str],
    *,
    device: str = "auto",
    cases: int | None = None,
    timeout: float = 10.0,
) -> Verification:
    """Runs the fixed battery and `cases` seeded ones, in worker processes, on one target.

    The workers import the target's file, so it must be defined at that file's top level.
    """
    from fuzzkern.engine import catalogue, verification
    from fuzzkern.engine.settings import Limits
    from fuzzkern.engine.zygotes import start_zygote

    with start_zygote(device) as zygote:
        found = catalogue.describe_all(zygote, _sources(target))
        drawn = verification.DRAWN_CASES if cases is None else cases
        return verification.run_battery(_only(found, target), drawn, Limits(timeout))


def check(
    target: Target | str | os.PathLike[str],
    inputs: Mapping[str, Any],
    upstream: Sequence[Any] = (),
    *,
    device: str = "auto",
    config: int = 0,
    only: str | None = None,
    tries: int = 1,
    timeout: float = 10.0,
) -> None:
    """Puts one call through the gates, and raises AssertionError if it breaks one.

    Tensors keep their strides and offset when they go to the device. Those that require
    gradients have them checked, for the `upstream` gradients of the outputs. `only` names one
    family of violations, as exported scripts do.
    """
    from fuzzkern.execution.devices import prepare
    from fuzzkern.spec.loading import load
    from fuzzkern.worker.single import Request, examine_apart

    def find() -> Target:
        if isinstance(target, Target):
            return target
        return _only([own for source in _sources(target) for own in load(source)], target)

    request = Request(inputs, upstream, prepare(device), config, only, tries, timeout)
    if problems := examine_apart(find, request):
        raise AssertionError("\n".join(problems))


def _sources(target: Target | str | os.PathLike[str]) -> list[Source]:
    if not isinstance(target, Target):
        return resolve(os.fspath(target))
    if not os.path.isfile(target.file):
        raise UsageError(f"{target.name} must be defined in a file, so that workers can import it")
    return [Source(os.path.realpath(target.file), target.name)]


def _only(found: Sequence[Any], asked: object) -> Any:
    if len(found) != 1:
        names = ", ".join(own.name for own in found) or "none"
        raise UsageError(f"{asked} must name one target, as FILE.py:NAME; it has {names}")
    return found[0]
