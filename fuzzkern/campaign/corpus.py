"""One target's corpus during a run: its starting cases, new entries, and pruning."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping
from functools import partial
from itertools import islice

from fuzzkern.campaign.store_writer import StoreWriter
from fuzzkern.fuzzer.battery import battery
from fuzzkern.fuzzer.nominal import excess, nominal_case, oversize
from fuzzkern.fuzzer.seeds import seed_cases
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.catalogue import TargetInfo
from fuzzkern.workers.settings import Settings


class Corpus:
    def __init__(
        self, target: TargetInfo, settings: Settings, workdir: Workdir, writer: StoreWriter
    ) -> None:
        self._name, self._workdir, self._writer = target.name, workdir, writer
        self._is_stored = settings.guided
        self.features: set[str] = set()
        self.complaints: list[str] = []
        self._entries: dict[str, list[str]] = {}
        self._redundant: set[str] = set()
        self._lock = threading.Lock()
        starts = [nominal_case(target.domain), *map(Case.loads, settings.starts)]
        if settings.battery:
            starts = [*battery(target.domain), *starts[1:]]
        elif settings.guided:
            stored, self.complaints = workdir.corpus(target.name, target.domain)
            starts += [*seed_cases(target.source, target.domain, self.complaints.append), *stored]
        if problem := excess(target.domain, target.domain.nominal):
            self.complaints.append(f"{target.name}: its ordinary case is too large: {problem}")
        large = [case for case in starts if needs_large_worker(case, target.domain)]
        self.large_starts = list({case.dumps(): case for case in large}.values())
        """Those that are for `LargeCases`, and not for the search."""
        self.starts = list(dict.fromkeys(case.dumps() for case in starts if case not in large))
        # A CPU cannot reach all that a GPU did, so it would discard what the GPU needs.
        self._may_prune = "gpu" in target.environment or not writer.database.ran_on_gpu(target.name)

    def __len__(self) -> int:
        return len(self._entries) if self._is_stored else 0

    def offer(self, case: str, features: list[str]) -> bool:
        """Adds the case if it reached a new feature, and returns whether it did."""
        with self._lock:
            if self.features.issuperset(features):
                return False
            self.features.update(features)
            self._entries[case] = features
        if self._is_stored:
            self._writer.later(partial(self._workdir.add_to_corpus, self._name, case))
        return True

    def note_redundant(self, case: str) -> None:
        """Records that a stored case passed and reached nothing new, so it may be pruned."""
        self._redundant.add(case)

    def entries(self, after: int = 0) -> dict[str, list[str]]:
        """Returns the cases and their features, oldest first, skipping `after` of them."""
        with self._lock:
            return dict(islice(self._entries.items(), after, None))

    def prune(self) -> None:
        """Removes the stored cases that this run has shown to add no feature to the rest."""
        if self._is_stored and self._may_prune:
            entries = self.entries()
            for case in (self._redundant | entries.keys()) - cover(entries):
                self._workdir.remove_from_corpus(self._name, case)


def needs_large_worker(case: Case, domain: Domain) -> bool:
    """The search needs the nominal case, however large it is."""
    return case.is_large or bool(case.dims != domain.nominal and oversize(case, domain))


def cover(entries: Mapping[str, Collection[str]]) -> set[str]:
    """Returns a greedy set cover of the features. The shorter case wins a tie."""
    left = {case: set(features) for case, features in entries.items()}
    chosen = set()
    while left:
        best = max(left, key=lambda case: (len(left[case]), -len(case)))
        chosen.add(best)
        covered = left.pop(best)
        left = {case: rest for case, features in left.items() if (rest := features - covered)}
    return chosen
