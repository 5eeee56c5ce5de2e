import pytest

import fuzzkern as fk
from fuzzkern.fuzzer.shrink import Shrinker
from fuzzkern.model.case import Layout, Mark, Recipe, Values
from tests.support import case_of

TARGET = fk.target(
    reference=lambda x, k: x,
    inputs={"x": fk.tensor("M N"), "k": fk.number(0, 1000)},
    dims={"M": (1, 512), "N": (1, 8192)},
)(lambda x, k: x)
MESSY = Recipe(
    Layout(order=(1,), pad=(3,), offset=7),
    Values("wide", 2.0**20, 5.0, marks=(Mark("nan", ((5, 1),)), Mark("3.0", ()))),
)


def shrunk(dims, fails):
    case = case_of(TARGET, dims, dtype="bfloat16", tensors={"x": MESSY}, scalars={"k": 777})
    assert fails(case)
    shrinker = Shrinker(TARGET.domain, case, lambda case, _: fails(case), by_luck=False)
    shrinker.run()
    return shrinker.case


@pytest.mark.parametrize(
    ("start", "fails", "smallest"),
    [
        ((300, 5000), lambda M, N: N > 1024, (1, 1025)),
        ((300, 5000), lambda M, N: N > 777 and M > 2, (3, 778)),
        ((300, 1337), lambda M, N: N == 1337, (1, 1337)),
        ((300, 4173), lambda M, N: N % 128 == 77, (1, 77)),
        ((300, 4000), lambda M, N: N > 100 and N % 7 == 3, (1, 101)),
        ((300, 300), lambda M, N: M == N > 5, (6, 6)),
        ((300, 300), lambda M, N: M * N > 4096, (1, 4097)),
    ],
)
def test_dims_shrink_to_the_known_minimum(start, fails, smallest):
    case = shrunk(dict(zip("MN", start, strict=True)), lambda case: fails(**case.dims))
    assert case == case_of(TARGET, dict(zip("MN", smallest, strict=True)))


def test_only_the_oddities_that_matter_remain():
    def fails(case):
        x = case.tensors["x"]
        has_nan = any(mark.value == "nan" for mark in x.values.marks)
        return has_nan and x.layout.offset % 2 == 1 and case.scalars["k"] > 40

    case = shrunk({"M": 9, "N": 99}, fails)
    assert case.tensors["x"] == Recipe(Layout(offset=1), Values(marks=(Mark("nan", ((0, 1),)),)))
    assert (case.dtype, case.scalars) == ("float32", {"k": 41})
