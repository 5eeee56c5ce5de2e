"""JUnit XML: a suite for each target, with a test for each finding and for each other gate."""

from __future__ import annotations

from collections import defaultdict
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from fuzzkern.model.severity import Severity
from fuzzkern.model.status import FAILING
from fuzzkern.report import text
from fuzzkern.report.digest import Digest, Entry, TargetReport

_TOTALS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def junit(digest: Digest, least: Severity = Severity.MINOR) -> str:
    """A finding below `least` is a skipped test, and not a failure."""
    root = Element("testsuites", name="fuzzkern")
    reports = {report.statistics.target: report for report in digest.targets}
    entries = defaultdict(list)
    for entry in digest.entries:
        entries[entry.finding.target].append(entry)
    for target in sorted({*reports, *entries}):
        suite = _add(root, "testsuite", name=target, time="0")
        properties = _add(suite, "properties")
        for entry in entries[target]:
            name, severity = f"severity.{entry.finding.id}", entry.finding.severity
            _add(properties, "property", name=name, value=severity or "unrated")
            _add_finding(suite, entry, digest, least)
        if target in reports:
            _add_gates(suite, reports[target])
        _count(suite, *_TOTALS)
    if digest.warnings:
        suite = _add(root, "testsuite", name="fuzzkern's warnings", time="0")
        for warning in digest.warnings:
            _add(_add_test(suite, warning.partition("\n")[0][:200]), "skipped", message=warning)
        _count(suite, *_TOTALS)
    _count(root, "tests", "failures", "errors")
    ElementTree.indent(root)
    document = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{document}\n'


def _add_finding(suite: Element, entry: Entry, digest: Digest, least: Severity) -> None:
    finding = entry.finding
    gate = f"{finding.gate}:{finding.kind}"
    test = _add_test(suite, f"{finding.id} {gate}")
    severity = text.severity(finding)
    if finding.status in FAILING and not finding.reaches(least):
        _add(test, "skipped", message=f"{severity}, which is below {least}: {finding.impact}")
    elif finding.status in FAILING:
        message = f"{digest.title(entry.group)}, {severity}: {finding.violation.message}"
        body = f"{text.explanation(finding)}\n\n{digest.command('repro', finding.id)}"
        _add(test, "failure", body, message=message, type=gate)
    elif finding.status != "fixed":
        _add(test, "skipped", message=f"{finding.status}: {finding.note}")


def _add_gates(suite: Element, report: TargetReport) -> None:
    statistics, gaps = report.statistics, list(report.gaps())
    suite.attrib |= {"time": f"{statistics.seconds:.3f}", "timestamp": report.started[:19]}
    searched = _add_test(suite, "most cases are judged")
    if not statistics.tested or statistics.counts["unchecked"]:
        _add(searched, "error", message=gaps[0], type="not tested")
    for gate, result in report.gates.items():
        if result.status != "fail":
            test = _add_test(suite, gate)
            if result.status != "pass":
                _add(test, "skipped", message=f"{result.status}: {result.detail}")
    _add(suite, "system-out", "\n".join([text.counts_line(statistics), *gaps]))


def _add_test(suite: Element, name: str) -> Element:
    return _add(suite, "testcase", name=name, classname=f"fuzzkern.{suite.get('name')}", time="0")


def _add(parent: Element, tag: str, body: str = "", **attributes: str) -> Element:
    """Adds a child. Escapes control characters and lone surrogates, which XML cannot hold."""
    element = ElementTree.SubElement(parent, tag, {k: text.safe(v) for k, v in attributes.items()})
    element.text = text.safe(body)
    return element


def _count(element: Element, *totals: str) -> None:
    for total in totals:
        element.set(total, str(sum(1 for _ in element.iter(_TOTALS[total]))))
