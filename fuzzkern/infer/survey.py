"""Judges the example call, and infers a declaration that has been tried against it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fuzzkern.errors import UsageError
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.infer import terms
from fuzzkern.infer.declaration import Declaration
from fuzzkern.infer.hosts import Host
from fuzzkern.infer.inference import Evidence, as_observed, infer
from fuzzkern.model import symptoms
from fuzzkern.model.case import Case
from fuzzkern.model.executor import Effort, ExecRequest, When, verdict_of
from fuzzkern.model.verdict import Verdict, Violation

_REDRAWS = (1, 2, 3)
"""Seeds. A failure that all of them show, and the example does not, needs what the example has."""
_MOST_TERMS = 12
_MOST_COST = 6e7
"""Estimated microseconds. An example that was sized for a GPU may take hours to interpret."""


class Survey:
    def __init__(
        self, host: Host, evidence: Evidence, stated: Mapping[str, Any], has_reference: bool = True
    ) -> None:
        """`stated` are the arguments of `fk.target` that the user has given."""
        self.host, self.evidence, self._stated = host, evidence, set(stated)
        self.taken: list[terms.Term] = []
        """The looser terms that the kernel has turned out to need."""
        self.has_peer = False
        self._terms, self._has_reference = dict(stated), has_reference

    def accepts(self, declaration: Declaration, on_host: bool = False) -> bool:
        return not self.host.try_reference(declaration, on_host)["error"]

    def meet_reference(self, declaration: Declaration) -> None:
        """Learns what the reference updates, and whether it is a kernel itself."""
        answer = self.host.try_reference(declaration)
        if answer["error"]:
            raise UsageError(f"the reference fails on the example call: {answer['error']}")
        if inplace := [*dict.fromkeys([*self._terms.get("inplace", ()), *answer["updated"]])]:
            self._terms["inplace"] = inplace
        self.has_peer = answer["launches"] > 0

    def holding(self, names: Iterable[str]) -> Declaration:
        """The declaration at the example's sizes, in which these tensors keep their values."""
        return self.with_terms(as_observed(replace(self.evidence, held=list(names))))

    def inferred(self) -> Declaration:
        # A kernel checks few sizes, so that it would accept ties that do not hold.
        can_ask = self._has_reference and not self.has_peer
        return self.with_terms(infer(self.evidence, self if can_ask else None))

    def with_terms(self, declaration: Declaration) -> Declaration:
        has_reference, known = self._has_reference and not self.has_peer, dict(self._terms)
        return replace(
            declaration, terms=known, has_reference=has_reference, has_peer=self.has_peer
        )

    def settle(self, declaration: Declaration) -> tuple[Case, Verdict]:
        """Judges the ordinary case, and takes each looser term that its violations call for."""
        for _ in range(_MOST_TERMS):
            declaration = self.with_terms(declaration)
            case = self._ordinary(declaration)
            quick = ExecRequest(
                case, effort=Effort.SEARCH, repeats=When.NEVER, cost_limit=_MOST_COST
            )
            verdict = verdict_of(self.host, quick)
            dtypes = self.host.dtypes
            if term := next(terms.conventions(declaration, verdict, dtypes, self._stated), None):
                self._take(term)
            elif not any(self.loosen(declaration, case, v) for v in symptoms.leading(verdict)):
                break
        is_clear = verdict.outcome in ("judged", "invalid") and not verdict.violations
        return case, verdict if is_clear else verdict_of(self.host, ExecRequest(case))

    def loosen(self, declaration: Declaration, case: Case, violation: Violation) -> bool:
        """Takes a customary precision if that is all that the case needs to pass."""
        if self.has_peer:
            return False
        for term in terms.precisions(declaration, violation, self.host.multiplies):
            request = ExecRequest(case, repeats=When.NEVER, precision=term.value)
            verdict = verdict_of(self.host, request)
            if verdict.outcome == "judged" and all(v.kind != "value" for v in verdict.violations):
                self._take(term)
                return True
        return False

    def hold_what_matters(self, violation: Violation | None) -> list[str]:
        """If values like the example's fail where its own pass, they have unseen structure.

        Returns the tensors that keep their values from now on. None stands for an invalid case.
        """
        evidence, held = self.evidence, [*self.evidence.calls[0].tensors]

        def passes(names: Iterable[str], seed: int) -> bool:
            case = replace(self._ordinary(self.holding(names)), seed=seed)
            verdict = verdict_of(self.host, ExecRequest(case, effort=Effort.SEARCH))
            again = violation and symptoms.of_family(verdict, symptoms.family(violation))
            return verdict.outcome != "invalid" and not again

        if any(passes(evidence.held, seed) for seed in _REDRAWS):
            return []
        held = [name for name in held if name not in evidence.parameters]
        if not passes(held, 0):
            return []
        for name in [name for name in held if name not in evidence.held]:
            others = [other for other in held if other != name]
            held = others if all(passes(others, seed) for seed in _REDRAWS[:2]) else held
        new = [name for name in held if name not in evidence.held]
        # Plain noise has no structure to miss: the example passed by luck.
        if len(new) == 1 and "noise" in evidence.calls[0].tensors[new[0]].traits:
            return []
        self.evidence = replace(evidence, held=held)
        return new

    def _ordinary(self, declaration: Declaration) -> Case:
        return replace(nominal_case(self.host.declare(declaration).domain), dtype=declaration.dtype)

    def _take(self, term: terms.Term) -> None:
        self.taken.append(term)
        self._terms[term.name] = term.value
