"""The HTML report: one file that asks the network for nothing."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
from collections import Counter
from datetime import UTC, datetime
from importlib import resources

import jinja2
from markupsafe import Markup

import fuzzkern
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import GATES
from fuzzkern.model.severity import Severity
from fuzzkern.model.status import FAILING
from fuzzkern.model.verdict import OUTCOMES
from fuzzkern.report import figures, text
from fuzzkern.report.digest import GROUPS, NEWS, Digest, Entry
from fuzzkern.store.tracking import Track, untracked

SHOWN = 50
"""Findings of each group that are in the page as it opens. The details of the others are
compressed, this many together, and unpacked when one is opened."""
_LEADING = 3
"""The worst findings, which open the page with their impact."""


def html(digest: Digest, track: Track = untracked) -> str:
    templates = _templates()
    templates.globals["digest"] = digest
    details = templates.get_template("finding.html")
    groups = _groups(digest)
    failing = [entry.finding for entry in digest.entries if entry.finding.status in FAILING]
    serious = sorted(filter(_is_serious, failing), key=lambda finding: finding.rank)
    later = [entry for entries in groups.values() for entry in entries[SHOWN:]]
    packs = (
        {entry.finding.id: details.render(entry=entry) for entry in later[at : at + SHOWN]}
        for at in track(range(0, len(later), SHOWN), "writing pages of findings")
    )
    assets = {kind: _asset(f"page.{kind}") for kind in ("css", "js")}
    return templates.get_template("page.html").render(
        groups=groups,
        severities=Counter(finding.severity or "unrated" for finding in failing),
        worst=serious[:_LEADING],
        packs=[_base64(gzip.compress(json.dumps(pack).encode(), 6, mtime=0)) for pack in packs],
        pack_of={entry.finding.id: at // SHOWN for at, entry in enumerate(later)},
        assets=assets,
        hashes={k: _base64(hashlib.sha256(asset.encode()).digest()) for k, asset in assets.items()},
        written=datetime.now(UTC).isoformat(),
    )


def _groups(digest: Digest) -> dict[str, list[Entry]]:
    """The digest's groups, with the minor findings that still fail moved to one of their own."""
    names = list(GROUPS)
    names.insert(names.index("failing") + 1, "minor")
    groups: dict[str, list[Entry]] = {name: [] for name in names}
    for entry in digest.entries:
        is_folded = entry.finding.status in FAILING and not _is_serious(entry.finding)
        groups["minor" if is_folded and len(digest.entries) > 1 else entry.group].append(entry)
    return groups


def _is_serious(finding: Finding) -> bool:
    return finding.reaches(Severity.MAJOR)


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fuzzkern.report"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else text.safe(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters |= {"moment": _moment, "duration": _duration}
    templates.filters |= {"number": "{:,}".format, "brief": _brief}
    templates.globals |= {"figures": figures, "text": text, "version": fuzzkern.__version__}
    templates.globals |= {"GATES": GATES, "NEWS": NEWS, "OUTCOMES": OUTCOMES, "SHOWN": SHOWN}
    return templates


def _asset(name: str) -> Markup:
    return Markup((resources.files("fuzzkern.report") / "templates" / name).read_text("utf-8"))


def _base64(data: bytes) -> Markup:
    return Markup(base64.b64encode(data).decode())


def _moment(iso: str) -> str:
    return f"{iso[:16].replace('T', ' ')} UTC"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _brief(count: int) -> str:
    if count < 10**4:
        return str(count)
    return f"{count // 1000}k" if count < 10**6 else f"{count / 1e6:.1f}M"
