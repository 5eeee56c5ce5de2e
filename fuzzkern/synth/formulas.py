"""Finds the formula of dims that gives an axis's length, from a few examples."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fuzzkern.model.shapes import Dims, evaluate

_DIVISORS = range(1, 17)
_MOST_SUMS = 20_000
"""Of one number of terms. That takes under a second."""


def formula_for(examples: Sequence[tuple[Dims, int]]) -> str | None:
    """The simplest size expression that fits every example, or None."""
    names = [*examples[0][0]]
    for formula in _candidates(names, examples):
        if all(evaluate(formula, dims) == length for dims, length in examples):
            return formula
    return None


def _candidates(names: list[str], examples: Sequence[tuple[Dims, int]]) -> Iterator[str]:
    lengths = np.array([length for _, length in examples], dtype=float)
    yield str(examples[0][1])
    varying = [name for name in names if len({dims[name] for dims, _ in examples}) > 1]
    products = [
        "*".join(factors)
        for count in (1, 2, 3)
        for factors in itertools.combinations_with_replacement(varying, count)
    ]
    quotients = [f"{p}//{name}" for p in products for name in varying if name not in p.split("*")]
    columns = {
        term: np.array([evaluate(term, dims) for dims, _ in examples], dtype=float)
        for term in (*products, *quotients, "1")
    }
    yield from (*products, *quotients)
    for divisor, term in itertools.product(_DIVISORS, products):
        times = round(lengths.sum() * divisor / max(columns[term].sum(), 1))
        scaled = f"{times}*{term}" if times > 1 else term
        yield scaled if divisor == 1 else f"{scaled}//{divisor}"
        yield f"({scaled}+{divisor - 1})//{divisor}"
    # With as many terms as examples, anything would fit.
    for count in range(1, min(4, len(examples))):
        for terms in itertools.islice(itertools.combinations(columns, count), _MOST_SUMS):
            matrix = np.stack([columns[term] for term in terms], 1)
            factors = np.linalg.lstsq(matrix, lengths, rcond=None)[0].round()
            if factors.all() and (matrix @ factors == lengths).all():
                yield _sum(dict(zip(terms, map(int, factors), strict=True)))


def _sum(factors: dict[str, int]) -> str:
    text = ""
    for term, factor in sorted(factors.items(), key=lambda item: item[1] < 0):
        size = abs(factor)
        scaled = f"{size}*({term})" if "//" in term else f"{size}*{term}"
        text += "+-"[factor < 0] + (str(size) if term == "1" else term if size == 1 else scaled)
    return text[1:] if text[0] == "+" else f"0{text}"
