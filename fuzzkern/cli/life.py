"""Commands that change stored findings: `triage`, `recheck` and `merge`."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from fuzzkern.campaign.recheck import Rechecked, recheck_all
from fuzzkern.cli import common
from fuzzkern.cli.browse import is_from
from fuzzkern.cli.common import say
from fuzzkern.errors import UsageError
from fuzzkern.harness.sources import resolve
from fuzzkern.model import severity
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import GATES
from fuzzkern.model.names import unknown
from fuzzkern.model.status import FAILING, MARKS
from fuzzkern.report import documents, text
from fuzzkern.report.bars import Bars
from fuzzkern.store import merge as merging
from fuzzkern.store.database import Database
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.zygotes import start_zygote


@contextlib.contextmanager
def _writing(workdir: Workdir) -> Iterator[Database]:
    """Opens the database for short writes, which need no lock and can go between a run's."""
    workdir.require()
    with contextlib.closing(workdir.database(create=True)) as database:
        yield database


@click.command()
@click.argument("finding_ids", metavar="[ID]...", nargs=-1)
@click.argument("status", metavar=f"{{{'|'.join(MARKS)}}}")
@click.option("--target", "typed", help="Those of this target: a name, FILE.py or FILE.py:NAME.")
@click.option("--gate", "gates", multiple=True, help="Those of this GATE or GATE:kind. Repeatable.")
@click.option(
    "--severity",
    "severities",
    type=click.Choice(severity.NAMES),
    multiple=True,
    help="Those of this severity. Repeatable.",
)
@click.option("--note", "--reason", "-m", default="", help="Why; shown in `show` and in reports.")
@common.workdir_option
def triage(
    finding_ids: tuple[str, ...],
    status: str,
    typed: str | None,
    gates: tuple[str, ...],
    severities: tuple[str, ...],
    note: str,
    workdir: Workdir,
) -> None:
    """Mark findings, by id or by a filter. It works while a run is going."""
    if status not in MARKS:
        raise UsageError(unknown("status", status, MARKS))
    if not (finding_ids or typed or gates or severities):
        raise UsageError("give an ID before the status, or --target, --gate or --severity")
    kinds = [f"{name}:{kind}" for name, gate in GATES.items() for kind in gate.kinds]
    if mistyped := next((gate for gate in gates if gate not in (*GATES, *kinds)), None):
        raise UsageError(unknown("gate", mistyped, [*GATES, *kinds * (":" in mistyped)]))
    path = os.path.realpath(typed) if typed else ""

    def matches(finding: Finding) -> bool:
        is_of_gate = not gates or not {finding.gate, f"{finding.gate}:{finding.kind}"}.isdisjoint(
            gates
        )
        # One that may yet prove worse must not be swept away with the minor ones.
        is_rated = finding.amplified or finding.severity is severity.Severity.CRITICAL
        is_as_severe = not severities or (is_rated and finding.severity in severities)
        is_of_target = not typed or is_from(finding.target, finding.source, typed, path)
        return is_of_gate and is_as_severe and is_of_target

    with _writing(workdir) as database, database.transaction():
        named = {finding.id: finding for finding in map(database.finding, finding_ids)}
        unfixed = () if named else (f for f in database.findings() if f.status != "fixed")
        if not (chosen := [*filter(matches, [*named.values(), *unfixed])]):
            raise UsageError(f"no finding in {workdir.path} fits that filter")
        for finding in chosen:
            database.mark(finding.id, status, note)
    for finding in chosen:
        say(f"{finding.id} was {finding.status}, and is now {status}")
    if status == "ignored" and not note.strip():
        common.warn('no reason is on record; give one with --note "..."')


@click.command()
@click.argument("finding_ids", metavar="[ID]...", nargs=-1)
@click.option(
    "--target",
    "typed",
    multiple=True,
    help="Only the findings of this harness, which may have moved since. Repeatable.",
)
@common.device_option
@common.fail_on_option
@common.min_severity_option()
@common.json_option
@common.workdir_option
def recheck(
    finding_ids: tuple[str, ...],
    typed: tuple[str, ...],
    device: str,
    fail_on: str,
    min_severity: severity.Severity,
    as_json: bool,
    workdir: Workdir,
) -> None:
    """Replay the stored findings on today's code, and mark those that are fixed or back."""
    sources = [source for name in typed for source in resolve(name)]
    results: list[Rechecked] = []
    with _writing(workdir) as database, contextlib.ExitStack() as held:
        findings = [database.finding(prefix) for prefix in finding_ids] or database.findings()
        if findings:
            zygote = held.enter_context(start_zygote(device))
            for seen in recheck_all(findings, sources, zygote, database):
                results.append(seen)
                if not as_json:
                    say(text.recheck_line(seen))
    if as_json:
        common.say_json([documents.recheck_json(seen) for seen in results])
    elif not results:
        say(f"no findings{' of those targets' * bool(typed)} in {workdir.path}")
    sys.exit(_exit_code(results, fail_on, min_severity))


def _exit_code(results: Sequence[Rechecked], fail_on: str, least: severity.Severity) -> int:
    failing = [seen for seen in results if seen.finding.status in FAILING]
    if any(
        seen.result == "fails" and (fail_on == "any" or seen.was != seen.finding.status)
        for seen in failing
        if seen.finding.reaches(least)
    ):
        return common.FOUND
    if any(seen.result == "broken" for seen in failing):
        return common.BROKEN
    return common.UNJUDGED if any(seen.result == "unknown" for seen in failing) else common.CLEAN


@click.command()
@click.argument("others", metavar="WORKDIR...", nargs=-1, required=True, type=Path)
@common.workdir_option
def merge(others: tuple[Path, ...], workdir: Workdir) -> None:
    """Add the findings, runs and corpora of other workdirs to this one. They are only read."""
    sources = [Workdir(path.expanduser()) for path in others]
    for source in sources:
        source.require()
        source.database().close()
    bars = Bars()
    with workdir.locked():
        for source in sources:
            if source.path.samefile(workdir.path):
                say(f"{source.path}: skipped, as it is the workdir itself")
                continue
            added, complaints = merging.merge(source, workdir, bars)
            for complaint in complaints:
                common.warn(complaint)
            said = ", ".join(f"{count} {what}" for what, count in added.items() if count)
            say(f"{source.path}: {said or 'nothing new'}")
