"""A predicate over the facts of a case, such as "L > W - 1 and slots[i] = -1 for some i"."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from fuzzkern.model.case import Scalar, tuples

Facts: TypeAlias = Mapping[str, Any]
"""Each fact's value by its name: a Scalar, or a sequence of the integers that a tensor holds.
A true-or-false fact is named by its sentence. Names are stored in findings, so never change one."""
Term: TypeAlias = tuple[str, ...]
"""A fact's name, as in ("N",), or an operator and its facts' names, as in ("*", "M", "N")."""
DTYPE, CONFIG = "(dtype)", "(config)"
"""The names of two facts, which no dim or input can have."""
GIVEN = "(given)"
"""The value of the fact that is named after an optional input, when that is not None."""
EACH = "[i]"
"""Marks the name of a fact that is a sequence."""
BELOW_ZERO = -math.ulp(0.0)
"""The limit by which "<=" says that a float is negative."""

_OPERATORS: dict[str, Callable[..., Any]] = {
    "*": lambda *factors: math.prod(factors),
    "+": operator.add,
    "-": operator.sub,
    "%": lambda a, b: a % b if b else a,
}
_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "=": lambda a, b: a == b and type(a) is type(b),
    "!=": lambda a, b: a != b or type(a) is not type(b),
    ">": lambda a, b: type(a) in (int, float) and a > b,
    "<=": lambda a, b: type(a) in (int, float) and a <= b,
    "power": lambda a, wanted: type(a) is int and (a.bit_count() == 1) == wanted,
}
_NEGATIONS = (
    (" stride other than 1", " stride of 1"),
    *((" is not ", " is "), (" is ", " is not "), (" are ", " are not ")),
    *((" holds ", " does not hold "), (" has ", " does not have "), (" have ", " do not have ")),
    (" requires ", " does not require "),
)


def values_of(term: Term, facts: Facts) -> tuple[Any, ...] | None:
    """The term's values: several if one of its facts is a sequence. None if a fact is unknown."""
    names = term[1:] or term
    if any(name not in facts for name in names):
        return None
    given = [tuple(v) if isinstance(v := facts[name], list | tuple) else (v,) for name in names]
    if len(term) == 1:
        return given[0]
    whole = ([value for value in values if type(value) is int] for values in given)
    return tuple(itertools.starmap(_OPERATORS[term[0]], itertools.product(*whole)))


@dataclass(frozen=True)
class Clause:
    """One test, which holds if any value of any of its terms passes it."""

    terms: tuple[Term, ...]
    test: str
    """One of "=", "!=", ">", "<=" and "power" (whether it is a power of two)."""
    value: Scalar
    modulus: int = 0
    """If not 0, the test is of the remainder."""

    def accepts(self, value: Any) -> bool:
        if self.modulus:
            return type(value) is int and _TESTS[self.test](value % self.modulus, self.value)
        return _TESTS[self.test](value, self.value)

    def holds(self, facts: Facts) -> bool | None:
        """None if the answer needs a fact that is not given."""
        found = [values_of(term, facts) for term in self.terms]
        if any(self.accepts(value) for values in found for value in values or ()):
            return True
        return None if None in found else False

    @property
    def names(self) -> set[str]:
        return {name for term in self.terms for name in term[1:] or term}

    def __str__(self) -> str:
        some = " for some i" * any(EACH in name for name in self.names)
        return " or ".join(map(self._words, self.terms)) + some

    def _words(self, term: Term) -> str:
        test, value = self.test, self.value
        text = f" {term[0]} ".join(term[1:]) or term[0]
        if test == "power":
            return f"{text} {'is' if value else 'not'} a power of two"
        if self.modulus or term[0] == "%":
            text = f"({text})" if self.modulus and len(term) > 1 else text
            remainder = f" % {self.modulus}" * bool(self.modulus)
            return f"{text}{remainder} {'==' if test == '=' else test} {value}"
        if term[0] == "-":
            assert isinstance(value, int)
            test, value = ("<", value + 1) if test == "<=" and value < 0 else (test, value)
            offset = f" {'-' if value < 0 else '+'} {abs(value)}" * bool(value)
            return f"{term[1]} {test} {term[2]}{offset}"
        if text in (DTYPE, CONFIG):
            what = "dtype" if text == DTYPE else "autotune config"
            return f"{what} {'other than ' * (test == '!=')}{value}"
        if value == GIVEN:
            return f"{text} is not None" if test == "=" else f"{text}=None"
        if isinstance(value, bool) and " " in text:
            return text if value == (test == "=") else _negated(text)
        if type(value) is int:
            if test in (">", "<=") and value > 1 and value % 8 == 7:  # K >= 256 is in the source.
                test, value = ">=" if test == ">" else "<", value + 1
            return f"{text} {test} {value}"
        if value == BELOW_ZERO:
            return f"{text} {'>=' if test == '>' else '<'} 0"
        if test in (">", "<="):
            return f"{text} {test} {value:g}"
        return f"{text}={value!r}" if test == "=" else f"{text} is not {value!r}"


def _negated(sentence: str) -> str:
    verb, negated = next((pair for pair in _NEGATIONS if pair[0] in sentence), ("", "not: "))
    return sentence.replace(verb, negated, 1)


@dataclass(frozen=True)
class Predicate:
    """Clauses that must all hold, and how cases that had no part in choosing them turned out."""

    clauses: tuple[Clause, ...] = ()
    inside: tuple[int, int] = (0, 0)
    """(failed, runs) of the fresh cases on which it holds."""
    outside: tuple[int, int] = (0, 0)
    """(failed, runs) of the others."""
    sufficient: bool = False
    """The cases on which it holds fail."""
    necessary: bool = False
    """The others pass."""
    ordinary_values: bool = False
    """It was tested on normal random floats only. Others, such as zeros, can hide a wrong value."""

    @property
    def is_exact(self) -> bool:
        return self.sufficient and self.necessary

    def holds(self, facts: Facts) -> bool | None:
        """None if the answer needs a fact that is not given."""
        answers = [clause.holds(facts) for clause in self.clauses]
        return False if False in answers else None if None in answers else True

    def __str__(self) -> str:
        alone = len(self.clauses) == 1
        return " and ".join(
            str(clause) if alone or len(clause.terms) == 1 else f"({clause})"
            for clause in self.clauses
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Predicate:
        fields = {key: tuples(value) for key, value in data.items()}
        clauses = ({key: tuples(value) for key, value in c.items()} for c in data["clauses"])
        fields["clauses"] = tuple(Clause(**clause) for clause in clauses)
        return cls(**fields)
