"""The `verify` command."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

import click

from fuzzkern.campaign.verification import DRAWN_CASES, Verification, run_battery
from fuzzkern.cli import common
from fuzzkern.cli.common import say
from fuzzkern.harness.sources import resolve
from fuzzkern.model.severity import Severity
from fuzzkern.report import documents, text
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.settings import Limits
from fuzzkern.workers.zygotes import start_zygote

_LINE_EVERY_SECONDS = 20.0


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
@common.min_severity_option()
@common.json_option
@common.workdir_option
def verify(
    targets: tuple[str, ...],
    device: str,
    cases: int,
    timeout: float,
    arch: str,
    min_severity: Severity,
    as_json: bool,
    workdir: Workdir,
) -> None:
    """Run a fixed battery, and give a result for each gate. Stores nothing."""
    sources = [source for typed in targets for source in resolve(typed)]
    results, limits = dict[str, Verification](), Limits(timeout, arch=arch)
    with start_zygote(device) as zygote:
        for target in describe_all(zygote, sources):
            gap = "\n" * bool(results)
            watch = _counter(target.name)
            results[target.name] = run_battery(target, cases, limits, watch, min_severity)
            if not as_json:
                say(gap + text.verification_table(results[target.name]))
    if as_json:
        by_name = {name: documents.verification_json(result) for name, result in results.items()}
        common.say_json({"targets": by_name})
    if any(result.failing for result in results.values()):
        sys.exit(common.FOUND)
    sys.exit(common.CLEAN if all(result.passed for result in results.values()) else common.UNJUDGED)


def _counter(name: str) -> Callable[[int, int], None]:
    shown = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _LINE_EVERY_SECONDS:
            shown = time.monotonic()
            say(f"{name}: {done} of {total} cases", err=True)

    return show
