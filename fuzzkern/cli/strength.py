"""`strength`: plants faults in a target's Triton kernels, and lists those that fuzzing misses."""

from __future__ import annotations

import random
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from fuzzkern.cli import common
from fuzzkern.cli.common import Positive, say
from fuzzkern.cli.startup import INTERRUPTED
from fuzzkern.errors import UsageError
from fuzzkern.harness.sources import resolve
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.settings import Limits

if TYPE_CHECKING:
    from fuzzkern.strength.results import Strength
    from fuzzkern.strength.supervisor import Supervisor

_COUNT = click.IntRange(min=1)
_SECONDS, _COMPILES = 5.0, 8


@click.command()
@common.targets_option
@click.option(
    "--mutants", type=_COUNT, default=100, show_default=True, help="The most for each target."
)
@click.option(
    "--seconds",
    type=Positive(),
    help=f"For each mutant, not counting compiling.  [default: {_SECONDS:g}, without --cases]",
)
@click.option("--cases", type=_COUNT, help="For each mutant.")
@click.option(
    "--compiles",
    type=_COUNT,
    help=f"For each mutant, on a GPU.  [default: {_COMPILES}, without --cases]",
)
@click.option(
    "--baseline",
    type=Positive(),
    default=6,
    show_default=True,
    help="The unchanged kernels are fuzzed first, for this many times what a mutant gets.",
)
@click.option("--seed", type=int, help="Picks the mutants. With --cases it repeats the whole run.")
@common.device_option
@click.option("--workers", type=_COUNT, help="In all.  [default: by the cores; 1 with --seed]")
@common.timeout_option
@click.option(
    "--large-gb",
    type=Positive(),
    help="A GPU's memory for a case past 2^31 elements.  [default: 3/4 of it]",
)
@click.option(
    "--fail-under",
    type=click.FloatRange(0, 100),
    metavar="PERCENT",
    help="Exit with 1 if a target kills less than this share of its mutants.",
)
@common.json_option
@common.workdir_option
def strength(
    targets: tuple[str, ...],
    mutants: int,
    seconds: float | None,
    cases: int | None,
    compiles: int | None,
    baseline: float,
    seed: int | None,
    device: str,
    workers: int | None,
    timeout: float,
    large_gb: float | None,
    fail_under: float | None,
    as_json: bool,
    workdir: Workdir,
) -> None:
    """Plant small faults in the Triton kernels, and list those that fuzzing does not find."""
    from fuzzkern.campaign.fleet import start_fleet
    from fuzzkern.strength import report
    from fuzzkern.strength.results import Budget, Plan
    from fuzzkern.strength.supervisor import Supervisor, first_cases
    from fuzzkern.workers.catalogue import describe_all

    if not cases:
        seconds, compiles = seconds or _SECONDS, compiles or _COMPILES
    sources = [source for typed in targets for source in resolve(typed)]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with start_fleet(device) as fleet:
        found = describe_all(fleet.launchers[0], sources, warn=common.warn)
        plan = Plan(
            seed=random.getrandbits(31) if seed is None else seed,
            workers=workers or (max(fleet.workers, fleet.compilers) if seed is None else 1),
            mutants=mutants,
            baseline=Budget(seconds, cases, compiles).times(baseline),
            each=Budget(seconds, cases, compiles),
            limits=Limits(timeout, large=int((large_gb or 0) * 2**30)),
        )
        starts = {target.name: first_cases(target, workdir, common.warn) for target in found}
        if not as_json:
            where = found[0].environment.get("gpu", "the CPU (Triton interpreted)")
            say(f"planting faults in {', '.join(starts)} on {where}, seed {plan.seed}")
        supervisor = Supervisor(found, fleet.launchers, plan, starts)
        was_stopped = _run_with_display(supervisor)
    results = supervisor.results
    if not any(result.has_kernels for result in results):
        raise UsageError("\n".join(f"{result.target}: {result.problem}" for result in results))
    if as_json:
        common.say_json({"seed": plan.seed, "targets": [*map(report.strength_json, results)]})
    else:
        say("\n\n".join(map(report.strength_text, results)))
    for error in (error for result in results for error in result.errors):
        raise error
    sys.exit(INTERRUPTED if was_stopped else _exit_code(results, fail_under))


def _run_with_display(supervisor: Supervisor) -> bool:
    """Returns whether the user stopped it."""
    from rich.console import Console
    from rich.text import Text

    from fuzzkern.strength.report import progress_line

    with Console(stderr=True).status("starting") as status:
        try:
            supervisor.run(lambda: status.update(Text(progress_line(supervisor.results))))
        except KeyboardInterrupt:
            return True
    return False


def _exit_code(results: Sequence[Strength], fail_under: float | None) -> int:
    if any(r.judged and 100 * r.killed < (fail_under or 0) * r.judged for r in results):
        return common.FOUND
    return common.CLEAN if all(result.judged for result in results) else common.UNJUDGED
