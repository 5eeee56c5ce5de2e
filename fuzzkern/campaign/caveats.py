"""Collects, over one run of one target, what its search did not cover."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping

from fuzzkern.errors import InternalError
from fuzzkern.fuzzer.declared import beyond_the_search, declared, ends_beyond_the_search, name_of
from fuzzkern.harness.domain import Domain
from fuzzkern.model.statistics import PREVENTED, UNEXERCISED

_MOST_ERRORS = 10
"""After so many failures of fuzzkern itself, the target is given up for this run."""


class Caveats:
    """The declared dims, dtypes and inputs that no case has exercised yet. Thread-safe."""

    def __init__(self, domain: Domain) -> None:
        self.errors: list[InternalError] = []
        self.is_surveyed = False
        """Whether a worker has said which listed dims no case can have."""
        self._lock = threading.Lock()
        self._missed = dict.fromkeys(declared(domain), "")
        self._missed |= dict.fromkeys(map(name_of, ends_beyond_the_search(domain)), "")
        self.needs_large_cases = bool(beyond_the_search(domain))
        """Whether some listed dims may be too large for the search."""
        self._prevented: dict[str, str] = {}
        self._exercised: set[str] = set()

    @property
    def exercised(self) -> list[str]:
        with self._lock:
            return sorted(self._exercised)

    @property
    def has_too_many_errors(self) -> bool:
        return len(self.errors) >= _MOST_ERRORS

    def add(
        self,
        exercised: Iterable[str] = (),
        missed: Mapping[str, str] | None = None,
        prevented: Mapping[str, str] | None = None,
    ) -> None:
        """Records what was exercised, and with a reason each, what was not or cannot be."""
        with self._lock:
            self._exercised.update(exercised)
            self._missed |= {n: why or self._missed.get(n, "") for n, why in (missed or {}).items()}
            self._prevented |= prevented or {}

    def add_error(self, error: InternalError) -> None:
        if not self.has_too_many_errors:
            self.errors.append(error)

    def notes(self) -> dict[str, str]:
        """Returns an entry of `Statistics.notes` for each thing not exercised."""
        with self._lock:
            reasons = self._missed | self._prevented
            return {
                (PREVENTED if name in self._prevented else UNEXERCISED) + name: why
                for name, why in reasons.items()
                if name not in self._exercised
            }
