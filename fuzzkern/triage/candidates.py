"""The clauses from which a failure's predicate may be built, each with its price in bits.

A plainer clause is cheaper, so that it wins over an odd one that fits the same cases by chance.
A set of cases is an int, with one bit for each.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

from fuzzkern.harness.domain import Domain
from fuzzkern.model.predicate import BELOW_ZERO, CONFIG, DTYPE, EACH, Clause, Facts, Term, values_of
from fuzzkern.model.shapes import names_in

_CLAUSE_BITS = 5.0
"""What any clause costs. It has to account for more than one stray outcome."""
_MODULI = {2**k: 1.5 for k in range(1, 17)} | dict.fromkeys((3, 5, 6, 7, 9, 10, 12), 4.5)
_OPERATOR_BITS = {"-": 1.5, "%": 2.0, "*": 2.0, "+": 4.0}
_MOST_PAIRED = 14
"""Pairs are formed among this many integer facts, dims first."""


class Candidate(NamedTuple):
    clause: Clause
    cases: int
    """Those on which it holds."""
    bits: float


class Table:
    """The facts and outcomes of the cases run so far. The first is the smallest failing one."""

    def __init__(self, domain: Domain, first: Facts) -> None:
        self.first, self.size, self.failing = first, 0, 0
        self._index: dict[Term, dict[Any, int]] = {
            t: defaultdict(int) for t in _terms(domain, first)
        }
        self._inputs = {*domain.inputs, "upstream"}
        self.add(first, True)

    def add(self, facts: Facts, fails: bool) -> None:
        bit = 1 << self.size
        self.size, self.failing = self.size + 1, self.failing | bit * fails
        for term, cases in self._index.items():
            for value in values_of(term, facts) or ():
                cases[type(value), value] |= bit  # True, 1 and 1.0 are three values.

    def candidates(self) -> list[Candidate]:
        """For each set of cases that includes the first, the cheapest clause that picks it out."""
        found = [each for term in self._index for each in self._on_term(term)]
        found += self._alternatives(found)
        cheapest = {c.cases: c for c in sorted(found, key=lambda c: c.bits)[::-1] if c.cases & 1}
        cheapest.pop((1 << self.size) - 1, None)
        return list(cheapest.values())

    def _on_term(self, term: Term) -> Iterator[Candidate]:
        seen = self._index[term]
        if len(seen) < 2 and not any(EACH in name for name in term):
            return
        price = _CLAUSE_BITS + _term_bits(term)
        whole = {value: cases for (kind, value), cases in seen.items() if kind is int}
        numbers = {value: cases for (kind, value), cases in seen.items() if kind is float} | whole
        tests = [*_equalities(term, seen)]
        if term[0] not in ("%", CONFIG):
            tests += _thresholds(term, numbers, self.failing)
        if term[0] not in ("%", "-", CONFIG) and whole:
            tests += _remainders(whole)
        for test, value, modulus, cases, bits in tests:
            if cases & 1 or len(term) == 1:
                yield Candidate(Clause((term,), test, value, modulus), cases, price + bits)

    def _alternatives(self, found: Iterable[Candidate]) -> Iterator[Candidate]:
        """One test of either of two dims, or of one fact of any of several tensors."""
        groups: dict[tuple, list[Candidate]] = defaultdict(list)
        for each in found:
            clause, (name, *rest) = each.clause, each.clause.terms[0]
            subject, _, sentence = name.partition(" ")
            is_sentence = subject.partition(".")[0] in self._inputs and clause.value is True
            is_ragged = clause.modulus and (clause.test, clause.value) == ("!=", 0)
            if not rest and ((is_sentence and sentence) or is_ragged):
                groups[sentence, clause.test, clause.value, clause.modulus].append(each)
        for group in groups.values():
            # An alternative is worth naming only if most of the cases that it adds fail.
            likely = [
                c for c in group if 2 * (c.cases & self.failing).bit_count() > c.cases.bit_count()
            ]
            sets = [
                *itertools.combinations(group[:8], 2),
                *(g for g in (likely, group) if len(g) > 2),
            ]
            for chosen in sets:
                terms = tuple(c.clause.terms[0] for c in chosen)
                first = chosen[0].clause
                clause = Clause(terms, first.test, first.value, first.modulus)
                yield Candidate(clause, _union(c.cases for c in chosen), chosen[0].bits + 3)


_Test = tuple[str, Any, int, int, float]
"""A clause's test, value and modulus, the cases on which it holds, and its price."""


def _terms(domain: Domain, first: Facts) -> list[Term]:
    def reach(name: str) -> float:
        """What varies most goes on the left, as in T < W - 1."""
        return math.inf if EACH in name else domain.dims[name].high if name in domain.dims else 0

    others = [n for n, value in first.items() if type(value) in (int, list) and n != CONFIG]
    whole = [*domain.free_dims, *(name for name in others if name not in domain.dims)]
    terms: list[Term] = [(name,) for name in dict.fromkeys((*whole, *first))]
    for a, b in itertools.combinations(whole[:_MOST_PAIRED], 2):
        if EACH in a and EACH in b:
            continue
        left, right = sorted((a, b), key=reach, reverse=True)
        terms += [("-", left, right), ("%", a, b), ("%", b, a)]
        terms += [("*", a, b), ("+", a, b)] if EACH not in left else []
    for spec in domain.inputs.values():
        used = dict.fromkeys(name for size in spec.sizes() for name in names_in(size))
        free = [name for name in used if name in domain.free_dims]
        terms += [("*", *part) for part in (free, free[1:], free[:-1]) if len(part) > 2]
    return list(dict.fromkeys(terms))


def _term_bits(term: Term) -> float:
    if len(term) > 1:
        return _OPERATOR_BITS[term[0]] + max(map(_term_bits, ((name,) for name in term[1:])))
    (name,) = term
    if name.isidentifier() or name in (DTYPE, CONFIG):
        return 0.0
    # A short sentence is a more general one: "is not contiguous", "holds NaN".
    return 3.0 if "(" in name and " " not in name else 0.5 + len(name) / 100


def _equalities(term: Term, seen: Mapping[tuple[type, Any], int]) -> Iterator[_Test]:
    for (kind, value), cases in seen.items():
        if kind is bool:
            yield "=", value, 0, cases, 0.0 if value else 1.0
            continue
        if (term[0] == "%" and value != 0) or (kind is float and not term[0].isidentifier()):
            continue
        is_few = len(seen) <= 4 and len(term) == 1
        bits = 0.0 if is_few or kind is not int else _number_bits(value, term)
        yield "=", value, 0, cases, bits
        if is_few or kind is not int or abs(value) <= 2 or len(term) == 1:
            others = _union(each for key, each in seen.items() if key != (kind, value))
            # That some element differs from a value says very little.
            vague = 4.0 if any(EACH in name for name in term) else 0.4
            yield "!=", value, 0, others, bits + vague * (term[0] != "%")


def _thresholds(term: Term, numbers: Mapping[Any, int], failing: int) -> Iterator[_Test]:
    """One between each two neighbouring values of which one has failed and the other passed."""
    order = sorted(numbers)
    sets = [numbers[value] for value in order]
    below = list(itertools.accumulate(sets, operator.or_))
    above = list(itertools.accumulate(sets[::-1], operator.or_))[::-1]
    for at, (low, high) in enumerate(itertools.pairwise(order)):
        rises = sets[at + 1] & failing and sets[at] & ~failing
        falls = sets[at] & failing and sets[at + 1] & ~failing
        if rises or falls:
            value = _roundest(low, high, term)
            bits = 0.2 + _number_bits(value + (term[0] == "-" and value < 0), term)
            yield from [(">", value, 0, above[at + 1], bits)] * bool(rises)
            yield from [("<=", value, 0, below[at], bits + 0.1)] * bool(falls)


def _remainders(whole: Mapping[int, int]) -> Iterator[_Test]:
    for wanted in (False, True):
        cases = _union(each for value, each in whole.items() if (value.bit_count() == 1) == wanted)
        yield "power", wanted, 0, cases, 1.5
    largest = max(whole)
    for modulus, bits in _MODULI.items():
        if modulus > largest:
            continue
        by_rest: dict[int, int] = defaultdict(int)
        for value, cases in whole.items():
            by_rest[value % modulus] |= cases
        yield "!=", 0, modulus, _union(each for rest, each in by_rest.items() if rest), bits
        for rest, cases in by_rest.items():
            if cases & 1:
                yield "=", rest, modulus, cases, bits + (1 + math.log2(modulus) / 2 if rest else 1)


def _roundest(low: Any, high: Any, term: Term) -> Any:
    """The plainest number that is at least `low` and below `high`."""
    if type(low) is int and type(high) is int:
        if term[0] == "-" or low < 0:
            return min(max(low, 0), high - 1)
        options = [(high - 1) >> k << k for k in range(high.bit_length() + 1)]
        return min(
            (n for n in (*options, high - 1) if n >= low), key=lambda n: _number_bits(n, term)
        )
    if low <= 0 < high:
        return 0.0
    if high == 0:
        return BELOW_ZERO
    middle = math.copysign(math.sqrt(abs(low)) * math.sqrt(abs(high)), low)
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 7))
    return next((value for value in rounded if low <= value < high), float(low))


def _number_bits(value: Any, term: Term) -> float:
    if type(value) is not int:
        return 2.0
    if term[0] == "-":
        return abs(value) * 0.7 if abs(value) <= 2 else 3 + math.log2(abs(value))
    ones = min(value.bit_count(), (value + 1).bit_count() + 0.3)
    return 0.0 if abs(value) <= 1 else min(0.8 * ones, 3.0)


def _union(sets: Iterable[int]) -> int:
    return reduce(operator.or_, sets, 0)
