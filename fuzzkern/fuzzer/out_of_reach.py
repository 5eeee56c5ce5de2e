"""Finds the features of a target's kernels that no case of its harness can reach.

What a kernel's own code rules out needs no cases. What its arguments rule out counts only once the
cases are typical: they have had both ends of each range and every choice, and each comparison in
the launcher has gone both ways, or cannot.
"""

from __future__ import annotations

import math
import random
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fuzzkern.fuzzer import sizes
from fuzzkern.fuzzer.inequalities import Prover, compared
from fuzzkern.fuzzer.kernel_proofs import ExactExplanation, LaunchFacts, form_of, is_impossible
from fuzzkern.fuzzer.mutate import Context
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.fuzzer.operand_features import sites
from fuzzkern.fuzzer.operand_sources import Sample
from fuzzkern.inputs.number import NumberInput
from fuzzkern.model.case import Case
from fuzzkern.model.formulas import CHECK, COMPARISONS, FIRST, Formulas, Row

_FIRST_REVIEW = 32
_TYPICAL_AFTER = 128
"""Cases, however soon all else has been seen."""
_MOST_SAMPLES = 400
_MOST_LACKING = 8
_EXPLANATIONS = 3
_ARMS = {"true": "if", "false": "else"}


class OutOfReach:
    def __init__(self, context: Context) -> None:
        self._context, self._rng = context, random.Random(0)
        self._samples: list[Sample] = []
        self._traits: set[tuple[Any, ...]] = set()
        self._lacking: list[tuple[Any, ...]] = []
        self._cases = 0
        self.features: set[str] = set()
        self.states: set[tuple[Formulas, int, str]] = set()
        """The same, as each function's node and state."""

    def observe(self, sample: Sample, is_new: bool, reached: Container[str]) -> bool:
        """Takes each case, and whether it had a new feature. Returns whether more is ruled out."""
        self._cases += 1
        case = sample.case
        traits: set[tuple[Any, ...]] = {("dtype", case.dtype), ("config", case.config)}
        traits.update(case.dims.items(), case.scalars.items())
        traits.update(("absent", name, r is None) for name, r in case.input_recipes().items())
        traits = (traits - self._traits) & self._wanted() if not traits <= self._traits else set()
        self._traits |= traits
        if is_new or traits or self._cases <= _FIRST_REVIEW:
            if len(self._samples) < _MOST_SAMPLES or traits:
                self._samples.append(sample)
        is_due = self._cases.bit_count() == 1 or (traits and self._wanted() <= self._traits)
        if self._cases < _FIRST_REVIEW or not is_due:
            return False
        before = len(self.features)
        with np.errstate(all="ignore"):
            self._review(reached)
        return len(self.features) > before

    def take_lacking(self) -> list[Case]:
        """After a review: small cases for the sizes and choices that no sample has had."""
        lacking, self._lacking, domain = self._lacking, [], self._context.domain
        if not lacking:
            return []
        nominal, found = nominal_case(domain), []
        least = {name: dim.nearest(1) for name, dim in domain.dims.items()}
        for name, value in (trait for trait in lacking if len(trait) == 2):
            if name in domain.dims:
                options = [nominal.with_dims({**dims, name: value}) for dims in (least, {})]
            elif name in domain.scalars:
                options = [nominal.with_recipe(name, value)]
            else:
                options = [replace(nominal, **{name: value})] if name in ("dtype", "config") else []
            found += [case for case in options if sizes.fits(domain, case.dims, case.scalars)][:1]
        return found

    def _wanted(self) -> set[tuple[Any, ...]]:
        domain = self._context.domain
        wanted: set[tuple[Any, ...]] = {("dtype", dtype) for dtype in domain.dtypes}
        wanted.update(("config", config) for config in range(self._context.config_count))
        for name, dim in domain.dims.items():
            wanted.update((name, size) for size in dim.allowed or (dim.low, dim.high))
        for name, spec in domain.inputs.items():
            ends = (spec.low, spec.high) if isinstance(spec, NumberInput) else spec.labels
            wanted.update((name, value) for value in ends)
            wanted.update(
                ("absent", name, is_absent) for is_absent in (False, True) * spec.optional
            )
        return wanted

    def _review(self, reached: Container[str]) -> None:
        rows = list({row: None for sample in self._samples for row in sample.operands})
        are_typical = self._cases >= _TYPICAL_AFTER and self._wanted() <= self._traits
        are_typical = are_typical and all(self._is_settled(row) for row in rows if not row.kernel)
        kernels = dict.fromkeys(row.kernel for row in rows if row.kernel)
        claims: dict[str, list[tuple[LaunchFacts, Formulas, int, str]]] = {}
        for facts in (LaunchFacts(name, self._samples, are_typical, self._rng) for name in kernels):
            for formulas in facts.functions:
                for feature, index, state in _features(formulas):
                    if feature not in reached and feature not in self.features:
                        claims.setdefault(feature, []).append((facts, formulas, index, state))
        proven: set[tuple[LaunchFacts, Formulas, int, str]] = set()
        every = [claim for each in claims.values() for claim in each]
        for _ in range(_EXPLANATIONS if are_typical else 1):
            proven.update(
                [claim for claim in every if claim not in proven and is_impossible(*claim)]
            )
            for facts in dict.fromkeys(claim[0] for claim in every):
                facts.explain_anew()
        for feature, needed in claims.items():
            if proven.issuperset(needed):
                self.features.add(feature)
                self.states.update(claim[1:] for claim in needed)
        if claims.keys() - self.features and self._cases >= _TYPICAL_AFTER / 2:
            self._lacking = sorted(self._wanted() - self._traits, key=repr)[:_MOST_LACKING]

    def _is_settled(self, row: Row) -> bool:
        """Whether no case is expected to take another way through this call of the launcher."""
        formulas = row.formulas
        calls = [
            (sample, sample.values(other))
            for sample in self._samples
            for other in sample.operands
            if other.formulas is formulas
        ]
        for index, (op, args, _, _, about) in enumerate(formulas.nodes):
            if op not in ("test", *COMPARISONS) or about == CHECK:
                continue
            ran = [(sample, values) for sample, values in calls if values[index] is not None]
            outcomes = {bool(values[index]) for _, values in ran if values[index] == values[index]}
            if len(outcomes) == 2 or not ran:
                continue
            # A test's argument is a comparison, which is looked at in its turn, or any number.
            sides = [[values[arg] for arg in args] for _, values in ran]
            gaps = {float(each[0] or 0) - float(sum(filter(None, each[1:]))) for each in sides}
            if len(gaps) == 1 and outcomes and not math.isnan(*gaps):
                continue
            if op == "test" or not outcomes or not self._keeps(row, index, *outcomes):
                return False
        return True

    def _keeps(self, row: Row, index: int, outcome: bool) -> bool:
        """Whether a launcher's comparison is bound to have this outcome."""
        op, args, _, _, _ = row.formulas.nodes[index]
        samples = [
            s for s in self._samples if row in s.operands and s.values(row)[index] is not None
        ]
        for sample in samples[:_EXPLANATIONS]:
            explanation, prover = ExactExplanation(sample, samples, self._rng), Prover()
            left, right = (form_of(explanation.expression(row, arg, FIRST), prover) for arg in args)
            if prover.refutes(compared(op, left, right, not outcome)):
                return True
        return not samples


def _features(formulas: Formulas) -> Iterator[tuple[str, int, str]]:
    """Those that `status --unreached` can list, each with a node and a state that would give it."""
    for site in sites(formulas):
        node = formulas.nodes[site.index]
        prefix = f"{formulas.name}:{node.line}"
        if site.op in ("trips", "mask"):
            yield from ((feature, site.index, state) for state, feature in site.features.items())
        elif site.op == "test" and node.about == "while":
            for state in ("1", "2", "many"):
                yield f"{prefix}:trips:{state}", site.index, "true"
            yield f"{prefix}:trips:0", site.index, "reached"
        elif site.op == "test":
            yield from ((f"{prefix}:{arm}", site.index, state) for state, arm in _ARMS.items())
