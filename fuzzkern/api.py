"""Python calls that mirror the commands. Each imports what it needs only when it is called."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fuzzkern.errors import UsageError
from fuzzkern.spec.architectures import architectures
from fuzzkern.spec.homes import refuse_while_loading, sources_of
from fuzzkern.spec.sources import Source
from fuzzkern.spec.target import Target

if TYPE_CHECKING:
    from fuzzkern.engine.settings import Settings
    from fuzzkern.engine.verification import Verification
    from fuzzkern.engine.zygotes import Zygote
    from fuzzkern.report.outcome import Outcome
    from fuzzkern.worker.single import Request


def fuzz(
    target: Target | str | os.PathLike[str],
    seconds: float | None = None,
    *,
    cases: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    workdir: str | os.PathLike[str] | None = None,
    workers: int = 1,
    timeout: float = 10.0,
    arch: str | Iterable[str] = (),
    max_findings: int | None = None,
) -> Outcome:
    """Replays one target's stored findings and searches for more, as `fuzzkern run` does.

    It stops after `seconds` or `cases`, or 10 seconds if neither is given. A finding does not
    raise: call the outcome's `check`. The target must have a name at the top level of a file.
    """
    from fuzzkern.engine.brief import Budget, default_workdir
    from fuzzkern.engine.zygotes import start_zygote

    refuse_while_loading("fk.fuzz")
    settings = Budget(seconds, cases, seed, workers, timeout, arch, max_findings).settings()
    sources, folder = sources_of(target), Path(workdir or default_workdir(Path()))
    with start_zygote(device) as zygote:
        return fuzz_from(zygote, sources, settings, folder)


def fuzz_from(zygote: Zygote, sources: list[Source], settings: Settings, folder: Path) -> Outcome:
    """`fuzz`, for a caller that keeps one zygote for many targets."""
    from fuzzkern.engine.brief import run_briefly
    from fuzzkern.engine.catalogue import describe_all
    from fuzzkern.report.outcome import Outcome

    found = describe_all(zygote, sources, seconds=settings.seconds)
    target = _only(found, ", ".join(map(str, sources)))
    progress = run_briefly(target, settings, folder)
    findings = sorted(progress.findings.values(), key=lambda own: not own.tolerance_free)
    return Outcome(progress.targets[0], findings, settings.seed, folder, progress.warnings)


def verify(
    target: Target | str | os.PathLike[str],
    *,
    device: str = "auto",
    cases: int | None = None,
    timeout: float = 10.0,
    arch: str | Iterable[str] = (),
) -> Verification:
    """Runs the fixed battery and `cases` seeded ones, in worker processes, on one target.

    The workers import the target's file, so it must be defined at that file's top level.
    """
    from fuzzkern.engine import catalogue, verification
    from fuzzkern.engine.settings import Limits
    from fuzzkern.engine.zygotes import start_zygote

    refuse_while_loading("fk.verify")
    sources, limits = sources_of(target), Limits(timeout, arch=",".join(architectures(arch or ())))
    with start_zygote(device) as zygote:
        found = catalogue.describe_all(zygote, sources)
        drawn = verification.DRAWN_CASES if cases is None else cases
        return verification.run_battery(_only(found, target), drawn, limits)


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
    arch: str | Iterable[str] = (),
    history: Sequence[Mapping[str, Any]] = (),
) -> None:
    """Puts one call through the gates, and raises AssertionError if it breaks one.

    Tensors keep their strides and offset when they go to the device. Those that require
    gradients have them checked, for the `upstream` gradients of the outputs; if
    none does, an `upstream` asks for all that the target declares. `only` names one
    family of violations, as exported scripts do. With `arch`, its launches must also fit those
    architectures. `history` lists calls to make first, each a dict with `inputs`, and perhaps
    `upstream`, `config` and `times`.

    Raises UsageError if the call cannot be judged, and InternalError if fuzzkern itself fails.
    """
    from fuzzkern.execution.devices import prepare
    from fuzzkern.execution.fake_gpu import load_harness as load
    from fuzzkern.report.text import safe
    from fuzzkern.triage.symptoms import is_family
    from fuzzkern.worker.interpreted_check import examine_interpreted, lacks_interpreter
    from fuzzkern.worker.single import Request, examine_apart

    refuse_while_loading("fk.check")
    if tries < 1:
        raise UsageError(f"tries must be at least 1, not {tries!r}")
    if only is not None and not is_family(only):
        raise UsageError(f"only={only!r} names no family of violations")

    def find() -> Target:
        if isinstance(target, Target):
            return target
        return _only([own for source in sources_of(target) for own in load(source)], target)

    request = Request(inputs, upstream, prepare(device), config, only, tries, timeout, history)
    archs = architectures(arch or ())
    problems, gap = _check_elsewhere(target, archs, request) if archs else ([], "")
    try:
        problems = problems or examine_apart(find, request)
    except UsageError as error:
        # Compiling settles RES-02 even for a kernel that cannot run here, as Gluon cannot.
        if archs and only and only.startswith("RES-02"):
            pass
        elif "needs a GPU" in str(error) and lacks_interpreter(request.device) and not history:
            problems = examine_interpreted(_only(sources_of(target), target), request)
        else:
            raise
    if problems:
        raise AssertionError(safe("\n".join(problems)))
    if gap:
        raise UsageError(f"this call cannot be judged for {', '.join(archs)}: {gap}")


def _check_elsewhere(
    target: Target | str | os.PathLike[str], archs: Sequence[str], request: Request
) -> tuple[list[str], str]:
    """One line for each violation, and why the call could not be followed to its end."""
    from fuzzkern.engine.cache import own_cache
    from fuzzkern.execution.clock import Clock
    from fuzzkern.triage.symptoms import family
    from fuzzkern.worker import elsewhere, parcels
    from fuzzkern.worker.emulators import emulating

    source = _only(sources_of(target), target)
    with emulating(archs, source, own_cache()) as emulators:
        name = _only(list(emulators[0].domains()), source)
        answers = elsewhere.ask_all(emulators, name, Clock(), parcel=parcels.pack(request))
    found = [own for own in elsewhere.violations_of(answers) if request.only in (None, family(own))]
    return [f"{own.gate}:{own.kind} {own.message}" for own in found], elsewhere.gap_of(answers)


def _only(found: Sequence[Any], asked: object) -> Any:
    if len(found) != 1:
        names = ", ".join(getattr(own, "name", None) or str(own) for own in found) or "none"
        raise UsageError(f"{asked} must name one target, as FILE.py:NAME; it has {names}")
    return found[0]
