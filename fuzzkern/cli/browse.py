"""Commands that only look: `findings`, `show`, `status` and `targets`."""

from __future__ import annotations

import contextlib
import os
from collections import Counter

import click

from fuzzkern.cli import common
from fuzzkern.cli.common import say, say_json
from fuzzkern.engine.catalogue import describe
from fuzzkern.engine.zygotes import start_zygote
from fuzzkern.errors import HarnessError
from fuzzkern.report import documents, text
from fuzzkern.spec.sources import Source, bundled, entry_points, resolve
from fuzzkern.store.workdir import Workdir
from fuzzkern.triage.finding import Finding

_unreached_option = click.option(
    "--unreached", is_flag=True, help="Also list kernel lines and mask states that never ran."
)


@click.command()
@click.option("--target", help="Only those of this target: a name, FILE.py or FILE.py:NAME.")
@common.json_option
@common.workdir_option
def findings(target: str | None, as_json: bool, workdir: Workdir) -> None:
    """List findings, tolerance-free ones first."""
    with contextlib.closing(workdir.database()) as database:
        found = [own for own in database.findings() if not target or _is_from(own, target)]
    if as_json:
        say_json([documents.finding_json(finding) for finding in found])
    else:
        scope = f"for {target} in {workdir.path}" if target else f"in {workdir.path}"
        say(text.findings_table(found) if found else f"no findings {scope}")


def _is_from(finding: Finding, typed: str) -> bool:
    """The harness need not exist any more."""
    location, path = Source.parse(finding.source, finding.target).location, os.path.realpath(typed)
    return typed in (finding.target, location) or path in (location, finding.source)


@click.command()
@click.argument("finding_id", metavar="ID")
@_unreached_option
@common.json_option
@common.workdir_option
def show(finding_id: str, unreached: bool, as_json: bool, workdir: Workdir) -> None:
    """Explain one finding."""
    with contextlib.closing(workdir.database()) as database:
        finding = database.finding(finding_id)
        statistics = database.statistics().get(finding.target)
    if as_json:
        say_json(documents.finding_json(finding))
        return
    say(text.explanation(finding))
    for key, reason in statistics.waivers.items() if statistics else ():
        say(f"  {'waived':<10}  {key}: {reason}")
    if statistics and unreached:
        say("\n".join(text.unreached(statistics)))


@click.command()
@_unreached_option
@common.json_option
@common.workdir_option
def status(unreached: bool, as_json: bool, workdir: Workdir) -> None:
    """Show what has been fuzzed, over all runs."""
    with contextlib.closing(workdir.database()) as database:
        totals = database.statistics()
        failing = Counter(own.target for own in database.findings() if own.status != "fixed")
    if as_json:
        by_name = {
            name: {**documents.statistics_json(own), "findings": failing[name]}
            for name, own in totals.items()
        }
        say_json({"targets": by_name})
        return
    for name, own in totals.items():
        say("\n".join([f"{text.counts_line(own)}; {failing[name]} findings", *text.caveats(own)]))
        if unreached:
            say("\n".join(text.unreached(own)))
    if not totals:
        say(f"no runs in {workdir.path}")


@click.command()
@click.option("--target", "typed", multiple=True, help="List the targets of this file or folder.")
@common.device_option
@common.json_option
@common.workdir_option
def targets(typed: tuple[str, ...], device: str, as_json: bool, workdir: Workdir) -> None:
    """List the bundled and installed targets."""
    sources = [source for own in typed for source in resolve(own)]
    rows = []
    with start_zygote(device) as zygote:
        for source in sources or map(Source, [*bundled(), *entry_points()]):
            try:
                found = [(own.name, True, own.summary) for own in describe(zygote, source, False)]
            except HarnessError as error:
                if typed:
                    raise
                found = [(source.location, False, f"unavailable: {error}")]
            rows += [(name, source.location, available, said) for name, available, said in found]
    if as_json:
        say_json(
            [dict(zip(("name", "source", "available", "summary"), r, strict=True)) for r in rows]
        )
    else:
        say(text.table(("TARGET", "SUMMARY"), ((name, said) for name, _, _, said in rows)))
