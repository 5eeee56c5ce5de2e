"""Commands that search: `run` and `verify`."""

from __future__ import annotations

import contextlib
import random
import signal
import sys

import click
import psutil

from fuzzkern.cli import common
from fuzzkern.cli.common import Positive, say
from fuzzkern.engine.campaign import Campaign
from fuzzkern.engine.catalogue import describe_all
from fuzzkern.engine.progress import Progress
from fuzzkern.engine.settings import Limits, Settings
from fuzzkern.engine.verification import DRAWN_CASES, run_battery
from fuzzkern.engine.zygotes import start_zygote
from fuzzkern.report import documents, text
from fuzzkern.spec.sources import resolve
from fuzzkern.store.workdir import Workdir

_COUNT = click.IntRange(min=1)
_NEXT_TO_NOTHING = 0.05
_MOST_DEFAULT_WORKERS = 8


@click.command()
@common.targets_option
@click.option("--hours", type=Positive(), help="Stop after this many hours.")
@click.option("--minutes", type=Positive(), help="Stop after this many minutes.")
@click.option("--seconds", type=Positive(), help="Stop after this many seconds.")
@click.option("--cases", type=_COUNT, help="Stop after this many cases of each target.")
@click.option("--seed", type=int, help="Repeats a run that has --cases and one worker.")
@common.device_option
@click.option("--workers", type=_COUNT, help="[default: by the cores; 1 with --seed]")
@common.timeout_option
@common.arch_option
@click.option(
    "--memory-gb", type=Positive(), default=2.0, show_default=True, help="Host memory for a case."
)
@click.option("--max-findings", type=_COUNT, help="Stop once the search has hit this many bugs.")
@click.option("--no-guidance", is_flag=True, help="Fresh cases only: no corpus, no constants.")
@click.option(
    "--fail-on",
    type=click.Choice(["any", "new"]),
    default="any",
    show_default=True,
    help="Which findings make the exit code 1.",
)
@common.workdir_option
def run(
    targets: tuple[str, ...],
    hours: float | None,
    minutes: float | None,
    seconds: float | None,
    cases: int | None,
    seed: int | None,
    device: str,
    workers: int | None,
    timeout: float,
    arch: str,
    memory_gb: float,
    max_findings: int | None,
    no_guidance: bool,
    fail_on: str,
    workdir: Workdir,
) -> None:
    """Fuzz, until a limit is reached or the run is stopped."""
    from fuzzkern.report.progress import Display  # rich takes a while to import.

    durations = [n * unit for n, unit in ((hours, 3600), (minutes, 60), (seconds, 1)) if n]
    if len(durations) > 1:
        raise click.UsageError("give only one of --hours, --minutes and --seconds")
    sources = [source for typed in targets for source in resolve(typed)]
    with workdir.locked(), start_zygote(device) as zygote:
        found = describe_all(zygote, sources)
        settings = Settings(
            seed=random.getrandbits(31) if seed is None else seed,
            seconds=durations[0] if durations else None,
            cases=cases,
            workers=workers or (1 if seed is not None else _default_workers(zygote.device)),
            # Handing cases on depends on timing, and a run of so many cases has to repeat.
            compilers=0 if cases or zygote.device == "cpu" else _spare_cores(),
            max_findings=max_findings,
            guided=not no_guidance,
            limits=Limits(timeout, int(memory_gb * 2**30), arch),
        )
        campaign = Campaign(found, settings, workdir)
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: campaign.interrupt())
        names, where = ", ".join(own.name for own in found), found[0].environment.get("gpu")
        say(f"fuzzing {names} on {where or 'the CPU (Triton interpreted)'}, seed {settings.seed}")
        with contextlib.closing(Display(settings.seconds)) as display:
            progress = campaign.run(display.update)
    _summarise(progress, workdir)
    if progress.new or (progress.findings and fail_on == "any"):
        sys.exit(common.FOUND)
    judged = (
        own.counts["judged"] > _NEXT_TO_NOTHING * own.counts["cases"] and own.arch_tested
        for own in progress.targets
    )
    sys.exit(common.CLEAN if all(judged) else common.UNJUDGED)


def _default_workers(device: str) -> int:
    """A few workers keep a GPU busy. The other cores are left for compiling and for triage."""
    return max(_spare_cores() if device == "cpu" else _spare_cores() // 2, 1)


def _spare_cores() -> int:
    return min(len(psutil.Process().cpu_affinity()) - 1, _MOST_DEFAULT_WORKERS)


def _summarise(progress: Progress, workdir: Workdir) -> None:
    for statistics in progress.targets:
        say("\n".join([text.counts_line(statistics), *text.caveats(statistics)]))
    if not progress.findings:
        say("no findings")
        return
    ranked = sorted(progress.findings.values(), key=lambda own: not own.tolerance_free)
    option = "" if str(workdir.path) == "crashes" else f" --workdir {workdir.path}"
    say(f"\n{text.findings_table(ranked)}\n\nnext: fuzzkern show {ranked[0].id}{option}")


@click.command()
@common.targets_option
@common.device_option
@click.option(
    "--cases",
    type=click.IntRange(min=0),
    default=DRAWN_CASES,
    show_default=True,
    help="Seeded cases to run after the fixed ones.",
)
@common.timeout_option
@common.arch_option
@common.json_option
@common.workdir_option
def verify(
    targets: tuple[str, ...],
    device: str,
    cases: int,
    timeout: float,
    arch: str,
    as_json: bool,
    workdir: Workdir,
) -> None:
    """Run a fixed battery, and give a result for each gate. Stores nothing."""
    sources = [source for typed in targets for source in resolve(typed)]
    with start_zygote(device) as zygote:
        results = {
            target.name: run_battery(target, cases, Limits(timeout, arch=arch))
            for target in describe_all(zygote, sources)
        }
    if as_json:
        common.say_json(
            {"targets": {n: documents.verification_json(r) for n, r in results.items()}}
        )
    else:
        say("\n\n".join(map(text.verification_table, results.values())))
    if any(result.findings for result in results.values()):
        sys.exit(common.FOUND)
    sys.exit(common.CLEAN if all(own.passed for own in results.values()) else common.UNJUDGED)
