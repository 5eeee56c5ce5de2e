import random
from functools import partial

import pytest

import fuzzkern as fk
from fuzzkern.fuzzer import mutate
from fuzzkern.fuzzer.avoidance import Avoidance


@fk.target(reference=lambda x: x, inputs={"x": fk.tensor("N")}, dims={"N": (1, 512)})
def copy(x):
    return x


def failing_shares(fails):
    """Of fresh cases, and of steered ones."""
    rng, avoidance = random.Random(0), Avoidance(copy.domain)
    draw = partial(mutate.fresh, mutate.Context(copy.domain, rng))
    steered = []
    for _ in range(600):
        case = avoidance.steered(draw, rng)
        avoidance.record(case, fails(case))
        steered.append(fails(case))
    return sum(fails(draw()) for _ in range(600)) / 600, sum(steered) / 600


@pytest.mark.parametrize(
    "fails", [lambda case: case.dims["N"] % 8 != 0, lambda case: case.dtype != "float32"]
)
def test_a_common_failure_takes_less_of_the_search_but_is_still_tried(fails):
    fresh, steered = failing_shares(fails)
    assert 0.1 < steered < 0.7 * fresh


@pytest.mark.parametrize("fails", [lambda case: True, lambda case: case.dims["N"] == 1])
def test_nothing_is_avoided_if_all_cases_fail_or_few_do(fails):
    rng, avoidance, draws = random.Random(0), Avoidance(copy.domain), []
    context = mutate.Context(copy.domain, rng)

    def draw():
        draws.append(mutate.fresh(context))
        return draws[-1]

    for _ in range(200):
        case = avoidance.steered(draw, rng)
        avoidance.record(case, fails(case))
    assert len(draws) == 200
