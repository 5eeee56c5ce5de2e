"""`report`: the workdir as HTML, JUnit XML or Markdown."""

from __future__ import annotations

import contextlib
import os
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from fuzzkern.cli import common
from fuzzkern.errors import UsageError
from fuzzkern.model.severity import Severity
from fuzzkern.report.bars import Bars
from fuzzkern.store.workdir import Workdir

_FORMATS = {".html": "html", ".htm": "html", ".xml": "junit", ".md": "markdown"}
_UNITS = {"m": "minutes", "h": "hours", "d": "days"}


def _moment(context: click.Context, option: click.Parameter, given: str | None) -> str | None:
    """Parses `--since` to ISO time in UTC, which is how the database stores and compares it."""
    if given is None:
        return None
    try:
        if match := re.fullmatch(r"([\d.]+)([mhd])", given):
            moment = datetime.now(UTC) - timedelta(**{_UNITS[match[2]]: float(match[1])})
        else:
            moment = datetime.fromisoformat(given).astimezone(UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter(f"{given!r} is not like 24h, 7d or 2026-03-01T22:00") from None
    if moment > datetime.now(UTC):
        raise click.BadParameter(f"{given!r} is in the future")
    return moment.isoformat()


@click.command()
@click.argument("finding_id", metavar="[ID]", required=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, dir_okay=False, allow_dash=True),
    help="The file to write, or -.  [default: WORKDIR/report.html; standard output for the others]",
)
@click.option(
    "--format",
    "kind",
    type=click.Choice(["html", "junit", "markdown"]),
    help="[default: by the output's suffix; else html, or markdown with an ID]",
)
@click.option(
    "--since",
    callback=_moment,
    help="News starts here: 24h, 7d, a date or a time.  [default: each target's latest run]",
)
@common.min_severity_option("In JUnit, findings below it are skipped tests, and not failures.")
@common.workdir_option
def report(
    finding_id: str | None,
    output: Path | None,
    kind: str | None,
    since: str | None,
    min_severity: Severity,
    workdir: Workdir,
) -> None:
    """Write the morning's report, or one finding as an issue. It needs no GPU and no harness."""
    from fuzzkern.report import digest, junit, markdown, page

    to_stream = output is None or str(output) == "-"
    if output and not to_stream and not (kind := kind or _FORMATS.get(output.suffix.lower())):
        raise UsageError(f"{output} ends in none of .html, .xml and .md; give --format")
    kind = kind or ("html" if finding_id is None else "markdown")
    bars = Bars()
    with contextlib.closing(workdir.database()) as database:
        found = digest.read(database, workdir.path, since, finding_id, bars)
    if not found.entries and not found.targets:  # Or a mistyped workdir would look clean.
        raise UsageError(f"no runs in {workdir.path}; is --workdir right?")
    if kind == "markdown":
        document = markdown.issue(found.entries[0]) if finding_id else markdown.summary(found)
    else:
        document = page.html(found, bars) if kind == "html" else junit.junit(found, min_severity)
    if output is None and kind == "html":
        output = workdir.path / (
            f"report_{found.entries[0].finding.id}.html" if finding_id else "report.html"
        )
    elif output is None or to_stream:
        click.echo(document.encode(), nl=False)
        return
    if output.resolve().is_relative_to(workdir.path.resolve()) and "fuzzkern.db" in output.name:
        raise UsageError(f"{output} is the database itself")
    _write(output, document)
    news = (f"{len(found.group(name))} {found.title(name).lower()}" for name in digest.NEWS)
    common.say(f"wrote {output}" + ("" if finding_id else f": {', '.join(news)}"))


def _write(output: Path, document: str) -> None:
    """Writes atomically, so that a full disk leaves the last report as it was."""
    real = output.resolve()
    partial = real.with_name(f".fuzzkern-{os.getpid()}.partial")
    try:
        if output.exists() and not output.is_file():  # A pipe or a device.
            output.write_text(document, encoding="utf-8")
            return
        real.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(document, encoding="utf-8")
        partial.replace(real)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise UsageError(f"cannot write {output}: {error.strerror}; -o names another") from None
