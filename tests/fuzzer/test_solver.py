"""The solver finds values that meet conditions, and the prover refutes only what cannot hold."""

import itertools
import operator
import random

import pytest

from fuzzkern.fuzzer.expressions import Variable, apply, of
from fuzzkern.fuzzer.inequalities import Prover, compared, number
from fuzzkern.fuzzer.solver import solve
from fuzzkern.model.formulas import ARITHMETIC, COMPARISONS

M, N = Variable(("dim", "M"), 1, 256, 8), Variable(("dim", "N"), 1, 10**6, 64)
m, n = of(M), of(N)


def equal(op, left, right, wanted):
    return apply("eq", apply(op, left, right), wanted)


PROBLEMS = {
    "coupled": (
        [equal("mod", n, 10, 0), equal("mul", n, 3, m), equal("mod", m, 7, 0)],
        lambda m, n: (m, n) == (210, 70),
    ),
    "factors": (
        [equal("mul", m, n, 251 * 3331), apply("gt", m, 1)],
        lambda m, n: m * n == 251 * 3331,
    ),
    "bits": (
        [equal("and_", n, 255, 90), equal("rshift", n, 8, m), apply("gt", m, 200)],
        lambda m, n: n == m * 256 + 90 and m > 200,
    ),
    "either": (
        [apply("not", apply("and", apply("ne", n, 777_777), apply("lt", m, 300)))],
        lambda m, n: n == 777_777,
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("vary", [False, True])
def test_every_answer_is_right_and_a_few_tries_give_one(name, vary):
    conditions, holds = PROBLEMS[name]
    answers = [a for seed in range(6) for a in solve(conditions, [], random.Random(seed), vary)]
    assert answers and all(holds(answer[M], answer[N]) for answer in answers)


def test_values_stay_in_their_range():
    assert solve([equal("add", m, 5, 300)], [], random.Random(0), False) == []


def test_a_wish_is_met_if_it_can_be():
    wishes = [equal("mod", n, 31, 5), apply("lt", n, 0)]
    best = solve([equal("mod", n, 29, 3)], wishes, random.Random(0), False)[0]
    assert (best[N] % 29, best[N] % 31) == (3, 5)


def truncated(a, b):
    return int(a / b)


KERNEL = {"floordiv": truncated, "mod": lambda a, b: a - truncated(a, b) * b}
RANGES = {"a": (-3, 9), "b": (1, 12)}


def random_term(rng, prover, rounds_down, depth):
    """A form, and the function that gives its value."""
    if not depth or rng.random() < 0.2:
        if rng.random() < 0.4:
            value = rng.randint(0, 8)
            return number(value), lambda point: value
        name = rng.choice(list(RANGES))
        low, high = RANGES[name]
        return prover.unknown(name, [number(low)], [number(high)]), operator.itemgetter(name)
    op = rng.choice(("add", "sub", "mul", "floordiv", "cdiv", "mod", "min", "max"))
    (left, f), (right, g) = (random_term(rng, prover, rounds_down, depth - 1) for _ in range(2))
    if op in ("floordiv", "cdiv", "mod"):
        divisor = rng.randint(1, 5)
        right, g = number(divisor), lambda point: divisor
    function = ARITHMETIC[op] if rounds_down else KERNEL.get(op, ARITHMETIC[op])
    return prover.apply(op, [left, right], rounds_down), lambda p: function(f(p), g(p))


@pytest.mark.parametrize("rounds_down", [True, False])
def test_the_prover_never_refutes_what_some_values_meet(rounds_down):
    rng, refuted, impossible = random.Random(0), 0, 0
    values = itertools.product(*(range(low, high + 1) for low, high in RANGES.values()))
    points = [dict(zip(RANGES, each, strict=True)) for each in values]
    for _ in range(400):
        prover, conditions, meeting = Prover(), [], points
        for _ in range(2):
            (left, f), (right, g) = (random_term(rng, prover, rounds_down, 2) for _ in range(2))
            op = rng.choice(list(COMPARISONS))
            conditions.append(compared(op, left, right, True))
            meeting = [point for point in meeting if COMPARISONS[op](f(point), g(point))]
        is_refuted = prover.refutes(*conditions)
        assert not (is_refuted and meeting)
        refuted, impossible = refuted + is_refuted, impossible + (not meeting)
    assert refuted > impossible / 2 > 20
