"""Stores the cases that are neither a finding nor a pass, so that a person can look into them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from fuzzkern.campaign.store_writer import StoreWriter
from fuzzkern.errors import InternalError
from fuzzkern.model.statistics import UNEXPLAINED
from fuzzkern.store.workdir import Workdir
from fuzzkern.triage.triager import Suspect
from fuzzkern.workers.catalogue import TargetInfo

_RECENT_CASES = 64


class KeptCases:
    """Stores one target's cases, and adds each to the corpus so that the next run retries it."""

    def __init__(self, target: TargetInfo, workdir: Workdir, writer: StoreWriter) -> None:
        self._target, self._workdir, self._writer = target, workdir, writer
        self._suspects = self._errors = 0
        self.notes: dict[str, str] = {}
        """A line for each, for `Statistics.notes`."""

    def update(
        self, suspects: Sequence[tuple[Suspect, str]], errors: Sequence[InternalError]
    ) -> None:
        """Takes two lists that only grow, and stores what is new in them."""
        for suspect, why in suspects[self._suspects :]:
            self._suspects += 1
            earlier = suspect.before.latest(_RECENT_CASES) if suspect.before else ()
            details = {
                "violation": asdict(suspect.violation),
                "replays": why,
                "outputs": json.loads(suspect.outputs or "{}"),
                "earlier_calls": [{"case": e.case.to_json(), "times": e.times} for e in earlier],
            }
            file = self._keep("suspects", suspect.case.dumps(), details)
            self.notes[f"{UNEXPLAINED}{file}"] = f"{suspect.violation.message}; {why}"
        for error in errors[self._errors :]:
            self._errors += 1
            summary = error.detail.rpartition("\n")[2][:300]
            if error.case:
                file = self._keep("errors", error.case, {"traceback": error.detail})
                summary += f"; the case is kept in {file}"
            self.notes.setdefault("error", summary)

    def _keep(self, folder: str, case: str, details: dict[str, Any]) -> str:
        """Stores one case, and returns its file's path within the workdir."""
        name, workdir = self._target.name, self._workdir
        file = workdir.kept_file(folder, name, case)
        document = {"case": json.loads(case), **details, "environment": self._target.environment}
        self._writer.later(partial(workdir.keep, file, json.dumps(document, indent=1)))
        if "history" not in document["case"]:
            self._writer.later(partial(workdir.add_to_corpus, name, case))
        return str(file.relative_to(workdir.path))
