import random
from functools import partial

import pytest

import fuzzkern as fk
from fuzzkern.errors import HarnessError
from fuzzkern.fuzzer import mutate
from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.fuzzer.cost_model import CostModel
from fuzzkern.fuzzer.frontier import Entry
from fuzzkern.fuzzer.nominal import completed, misfit
from fuzzkern.fuzzer.seeds import seed_cases
from fuzzkern.harness.loading import load
from fuzzkern.harness.sources import Source, shipped
from fuzzkern.model.case import Case, Layout
from fuzzkern.model.layouts import strides

DOMAIN = fk.target(
    reference=lambda **_: 0,
    inputs={
        "a": fk.tensor("H N"),
        "b": fk.tensor("H N"),
        "bias": fk.tensor("G", optional=True, contiguous=True),
        "ids": fk.indices("H", below="N", also=[-100]),
        "cu": fk.offsets("N"),
        "eps": fk.choice(1e-6, True, 1),
        "k": fk.number(1, 5),
    },
    dims={"H": (0, 32), "G": (1, 8), "N": (0, 100_000)},
    where=lambda H, G: H % G == 0,
    grad=["a", "b"],
)(lambda **_: 0).domain


@pytest.fixture(scope="module")
def cases():
    at = mutate.Context(DOMAIN, random.Random(0), [1337], [0.5], [(4, 4), (4,)], config_count=3)
    made = [mutate.fresh(at) for _ in range(1500)]
    made += [mutate.mutate(case, at) for case in made[:500]]
    return made + [mutate.crossover(*at.rng.sample(made, 2), at) for _ in range(500)]


def test_every_case_fits_the_harness_and_survives_json(cases):
    for case in cases:
        assert misfit(case, DOMAIN) is None
        assert Case.loads(case.dumps()) == case
        assert case.tensors["bias"] is None or not case.tensors["bias"].layout.step


def test_every_kind_of_oddity_is_drawn(cases):
    assert {aspect for case in cases for aspect in aspects(case, DOMAIN)} == {
        *("strides", "offset", "far", "config", "same", "absent", "unused", "grad", "cuts"),
        *("subnormal", "dtype", "nonfinite", "values", "scalar"),
    }
    assert {0, 1, 64, 65, 1337, 65537, 100_000} <= {case.dims["N"] for case in cases}


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (Layout(), (20, 5, 1)),
        (Layout(order=(1,)), (20, 1, 4)),
        (Layout(pad=(3,)), (32, 8, 1)),
        (Layout(step=(2,)), (40, 10, 2)),
        (Layout(broadcast=(1,)), (5, 0, 1)),
        (Layout(far=2), (2**30, 5, 1)),
    ],
)
def test_strides(layout, expected):
    assert strides(layout, (3, 4, 5)) == expected


def test_pace_gives_costly_shapes_fewer_cases_but_some():
    at, pace, costs = mutate.Context(DOMAIN, random.Random(1)), CostModel(DOMAIN), []
    for _ in range(1500):
        case = pace.choose(lambda: mutate.fresh(at), at.rng)
        costs.append(1000 + 10 * case.dims["N"])
        pace.record(case, costs[-1], finished=True)
    blind = [1000 + 10 * mutate.fresh(at).dims["N"] for _ in costs]
    assert sum(costs) < sum(blind) / 4
    assert max(costs) > 300_000


def test_pace_gives_far_strides_a_tenth_of_the_time_where_they_are_costly():
    def far_cases(far_cost):
        at, pace, count = (
            mutate.Context(DOMAIN, random.Random(1)),
            CostModel(DOMAIN, (), far_cost),
            0,
        )
        for _ in range(1000):
            case = pace.choose(lambda: mutate.fresh(at), at.rng)
            pace.record(case, 2000, finished=True)
            count += case.is_far
        return count

    assert far_cases(0) > 10
    assert far_cases(80_000) == 3


@pytest.mark.parametrize("text", ["[]", "{}", '{"format": 2}', '{"dims": 3, "dtype": 1}'])
def test_anything_else_is_refused_as_a_case(text):
    with pytest.raises(ValueError, match=r"not a case|newer"):
        Case.loads(text)


@pytest.mark.parametrize("scale", ["2", None, float("nan")])
def test_a_bad_number_in_a_case_is_named(scale):
    with pytest.raises(ValueError, match="scale must be a finite number"):
        Case.from_json({"dims": {}, "dtype": "", "tensors": {"x": {"values": {"scale": scale}}}})


@pytest.mark.parametrize("name", [path.stem for path in shipped("seeds").glob("*.json")])
def test_bundled_seeds_fit_their_targets(name):
    try:
        (target,) = load(Source(name))
    except HarnessError as error:
        if not isinstance(error.__cause__, ImportError) or name.startswith(("glr", "demo")):
            raise
        pytest.skip(str(error.__cause__))
    seeds = seed_cases(Source(name))
    assert seeds
    assert not any(misfit(completed(seed, target.domain), target.domain) for seed in seeds)


def test_a_frontier_entry_learns_which_dim_its_feature_needs():
    at = mutate.Context(DOMAIN, random.Random(1))
    entry = Entry(mutate.fresh(at), ["rare"], "rare")

    def share_that_keeps_the_feature():
        resize = partial(mutate.resize, at=at)
        children = [entry.step(entry.case, resize, at.rng) for _ in range(200)]
        kept = [child.dims["N"] == entry.case.dims["N"] for child in children]
        for child, has in zip(children, kept, strict=True):
            entry.learn(entry.case, child, ["rare"] * has)
        return sum(kept) / len(kept)

    assert share_that_keeps_the_feature() < 0.7
    assert 0.8 < share_that_keeps_the_feature() < 1
    parents = [entry.parent(at.rng).dims for _ in range(50)]
    assert {dims["N"] for dims in parents} == {entry.case.dims["N"]}
    assert len({dims["H"] for dims in parents}) > 1
