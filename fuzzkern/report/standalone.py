"""A finding as a script that needs no fuzzkern, and that has been seen to fail."""

from __future__ import annotations

import io
import re
import tokenize
from dataclasses import asdict

from fuzzkern.errors import InternalError, UsageError
from fuzzkern.model.finding import Finding
from fuzzkern.report.text import facts, safe
from fuzzkern.standalone.trial import Draft, why_not_shown
from fuzzkern.triage.analysis import replays_needed
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.executor import WorkerExecutor

_FOLDERS = re.compile(r"(?<![\w.:/)\]])(?:/[^/\s'\"]+)+/(?=[\w.])")
_UPSTREAM_FACTS = ("broke", "impact", "at", "case", "depends on", "on")
"""What someone who does not know fuzzkern can use."""


def standalone_script(finding: Finding, executor: WorkerExecutor) -> tuple[str, Draft]:
    """The first draft that fails as the finding does. Raises UsageError if there is none."""
    try:
        answer = executor.job(
            "fuzzkern.standalone.script:drafts",
            case=finding.case.to_json(),
            violation=asdict(finding.violation),
            tries=replays_needed(finding),
            timeout=executor.limits.timeout,
        )
    except Death as death:
        if death.how == "failed":
            raise InternalError(death.detail, finding.case.dumps()) from None
        answer = {"refused": f"while its case ran, {death}"}
    executor.close()  # A GPU's memory is the script's now.
    reasons = [answer["refused"]] if "refused" in answer else []
    for draft in (Draft(**fields) for fields in answer.get("drafts", ())):
        source = _with_header(finding, draft)
        if not (reason := _leak(source, draft) or why_not_shown(source, draft)):
            return source, draft
        reasons.append(reason)
    raise UsageError(
        f"{finding.id} cannot be shown without fuzzkern: {'; '.join(dict.fromkeys(reasons))}."
        " Without --standalone, the script uses fuzzkern's checks"
    )


def _leak(source: str, draft: Draft) -> str:
    """Says so if the script names a folder of this machine, as a longer string may."""
    folders = (folder for folder in draft.private_folders if folder.count("/") > 1)
    found = next((folder for folder in folders if folder in source), None)
    return f"the harness's code holds the path {found}" if found else ""


def _with_header(finding: Finding, draft: Draft) -> str:
    """The draft under a header, with the folders taken out of the paths in comments."""
    # The first two lines are ours: Python would take a "coding:" there as the file's encoding.
    header = [
        "A bug report. This script fails while the bug is there, and passes once it is gone.",
        "",
    ]
    known = facts(finding) | {"impact": finding.impact}
    known["at"] = known["at"].rpartition("/")[2]
    for label in filter(known.get, _UPSTREAM_FACTS):
        header += (
            safe(f"{label + ':':<12}{known[label]}").replace("\n", "\n" + " " * 12).split("\n")
        )
    header += [f"{'needs:':<12}{safe(', '.join(draft.libraries))}"]
    header += [f"{'set:':<12}{name}, to the path that it names" for name in draft.variables]
    folders = sorted((f for f in draft.private_folders if f.count("/") > 1), key=len, reverse=True)
    for folder in folders:  # These may hold spaces.
        header = [line.replace(f"{folder}/", "") for line in header]
    lines = "".join([*(f"# {line}".rstrip() + "\n" for line in header), "\n", draft.code]).split(
        "\n"
    )
    tokens = tokenize.generate_tokens(io.StringIO("\n".join(lines)).readline)
    for token in reversed([*tokens]):
        (first, start), (last, _) = token.start, token.end
        is_docstring = token.type == tokenize.STRING and token.line.lstrip().startswith('"""')
        if token.type == tokenize.COMMENT or is_docstring:
            for at in range(first - 1, last):
                keep = start if at == first - 1 else 0
                lines[at] = lines[at][:keep] + _FOLDERS.sub("", lines[at][keep:])
    return "\n".join(lines)
