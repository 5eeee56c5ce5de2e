"""Markdown: one finding as an upstream issue, or a night's summary.

Stored text stands only in code spans and fences, where neither markup nor an @name takes effect.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from fuzzkern.harness.sources import Source
from fuzzkern.model.gates import GATES
from fuzzkern.report import text
from fuzzkern.report.digest import GROUPS, NEWS, Digest, Entry

_LISTED = 50
_VERSIONS = ("gpu", "arch", "cuda", "torch", "triton", "python", "platform", "fuzzkern", "commit")


def issue(entry: Entry) -> str:
    return "\n\n".join(_issue(entry)) + "\n"


def summary(digest: Digest) -> str:
    parts = ["# fuzzkern report"]
    for name in GROUPS:
        if (entries := digest.group(name)) or name in NEWS:
            lines = [f"- {_span(text.headline(entry.finding))}" for entry in entries[:_LISTED]]
            lines += [f"- and {len(entries) - _LISTED} more"] * (len(entries) > _LISTED)
            parts += [f"## {digest.title(name)}: {len(entries)}", "\n".join(lines)]
    counts = [text.counts_line(target.statistics) for target in digest.targets]
    gaps = [line for target in digest.targets for line in target.gaps()]
    sections = {"Warnings": digest.warnings, "Targets": counts, "Waived or not tested": gaps}
    for title, section in sections.items():
        parts += [f"## {title}", _fence("\n".join(section))] if section else []
    return "\n\n".join(filter(None, parts)) + "\n"


def _issue(entry: Entry) -> Iterator[str]:
    finding, evidence = entry.finding, entry.evidence
    facts, gate = text.facts(finding), f"{finding.gate}:{finding.kind}"
    yield f"# {_span(finding.target)} fails {_span(gate)} at {_span(text.shape_of(finding))}"
    yield (
        f"Expected: {GATES[finding.gate].contract}. Found by fuzzkern, which runs the kernel"
        " beside a float64 PyTorch reference."
    )
    yield _fence(finding.violation.message)
    fields = {"Severity": text.severity(finding), "Impact": finding.impact, "Case": facts["case"]}
    fields |= {"Worst case": facts["worst"], "At": _short(finding.violation.location)}
    fields |= {"Depends on": facts["depends on"] * finding.minimised, "Line": facts["line"]}
    fields |= {"Hint": finding.cause.hint, "Note": finding.note}
    yield _list(fields | {"Fails": "{} of {} replays".format(*finding.reproduced)})
    for code in evidence.get("code", ())[:1]:
        yield from ("## Source", _span(_short(code["file"])), _fence(_numbered(code)))
    yield "## To reproduce"
    yield from _reproducer(entry)
    yield "## Environment"
    known = {"gpu": "none; Triton is interpreted on the CPU"} | finding.environment
    yield _list({key: known.get(key, "") for key in _VERSIONS})


def _reproducer(entry: Entry) -> Iterator[str]:
    """Yields the script, and the harness file too, since the issue's reader does not have it."""
    finding = entry.finding
    location = Source.parse(finding.source, finding.target).location
    harness = entry.evidence.get("harness") if location.endswith(".py") else None
    name = PurePath(location).name
    source = str(Source(name, finding.target)) if harness else finding.source
    violation = replace(finding.violation, location=_short(finding.violation.location))
    portable = replace(finding, source=source, violation=violation)
    if not (script := replace(entry, finding=portable).script()):
        yield f"No script is stored; {_span(f'fuzzkern export {finding.id}')} writes one. The case:"
        yield _fence(finding.case.dumps(), "json")
        return
    if harness:
        yield f"Save this as {_span(name)}, beside any module of ours that it imports:"
        yield _fence(harness.expandtabs(), "python")
    yield "With fuzzkern installed, this script fails while the bug is there:"
    yield _fence(script, "python")


def _numbered(code: Mapping[str, Any]) -> str:
    return "\n".join(
        f"{'>' if number == code.get('marked') else ' '}{number:4}  {line}".rstrip()
        for number, line in enumerate(code["lines"], code["first"])
    )


def _short(location: str) -> str:
    """Returns the path within its package, or the file's name, without the local folders."""
    _, installed, inside = location.rpartition("-packages/")
    return inside if installed else PurePath(location).name


def _list(items: Mapping[str, str]) -> str:
    return "\n".join(f"- {key}: {_span(value)}" for key, value in items.items() if value)


def _span(content: str) -> str:
    content = text.safe(content).replace("\n", "\\n")
    ticks, space = _ticks(content, 1), " " * ("`" in content)
    return f"{ticks}{space}{content}{space}{ticks}"


def _fence(content: str, language: str = "text") -> str:
    ticks = _ticks(content, 3)
    return f"{ticks}{language}\n{text.safe(content).rstrip()}\n{ticks}"


def _ticks(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])
