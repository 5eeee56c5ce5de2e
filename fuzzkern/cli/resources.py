"""`resources`: compiles a target's kernels for GPUs that need not be there."""

from __future__ import annotations

import sys

import click

from fuzzkern.cli import common
from fuzzkern.cli.common import say
from fuzzkern.harness.sources import resolve
from fuzzkern.model.architectures import ARCHITECTURES, DEFAULT, architectures
from fuzzkern.model.dtypes import dtype_name
from fuzzkern.report.text import safe
from fuzzkern.store.workdir import Workdir


@click.command()
@common.targets_option
@click.option(
    "--arch",
    "archs",
    multiple=True,
    default=DEFAULT,
    show_default=True,
    help=f"One of {', '.join(ARCHITECTURES)}. Repeatable.",
)
@click.option("--dtype", "dtypes", multiple=True, help="Only this dtype. Repeatable.")
@click.option(
    "--allow-skipped",
    is_flag=True,
    help="Do not fail for a config that the autotuner would skip in favour of another.",
)
@common.json_option
@common.workdir_option
def resources(
    targets: tuple[str, ...],
    archs: tuple[str, ...],
    dtypes: tuple[str, ...],
    allow_skipped: bool,
    as_json: bool,
    workdir: Workdir,
) -> None:
    """Compile the known cases for an architecture, and check its limits. Needs no GPU."""
    from rich.console import Console
    from rich.text import Text

    from fuzzkern.campaign.resources import survey
    from fuzzkern.report import resources as report

    names, chosen = architectures(archs), [dtype_name(dtype) for dtype in dtypes]
    sources = dict.fromkeys(source for typed in targets for source in resolve(typed))
    with Console(stderr=True).status("loading") as status:
        surveys = [
            result
            for source in sources
            for result in survey(
                source, names, chosen, workdir, lambda t: status.update(Text(safe(t)))
            )
        ]
    if as_json:
        common.say_json(report.resources_json(surveys))
    else:
        say("\n\n".join(map(report.resources_text, surveys)))
    warnings = (line for s in surveys for line in (*s.warnings, *report.resources_caveats(s)))
    for line in dict.fromkeys(warnings):
        say(line, err=True)
    failing = [k for s in surveys for k, _ in s.kernels.values() if k.problem and not k.guessed]
    if not all(kernel.skipped for kernel in failing):
        sys.exit(common.FOUND)
    if failing and not allow_skipped:
        say("every launch has a config that loads; --allow-skipped accepts the others", err=True)
        sys.exit(common.FOUND)
    sys.exit(common.CLEAN if all(s.tested for s in surveys) else common.UNJUDGED)
