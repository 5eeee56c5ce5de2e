"""Rare code is run again in the forms in which its faults show."""

from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.fuzzer.revisit import revisits
from fuzzkern.harness.loading import load
from fuzzkern.harness.sources import resolve
from fuzzkern.model.case import Case, Layout, Values
from tests.support import write_row_sum


def domain_of(folder, options=""):
    (source,) = resolve(str(write_row_sum(folder, options=options)))
    return load(source)[0].domain


def test_one_odd_row_becomes_several_ordinary_ones_and_then_has_a_tile_of_one_lane(tmp_path):
    domain = domain_of(tmp_path, 'grad=["x"]')
    odd = Case({"M": 1, "N": 3000}, "bfloat16", nominal_case(domain).tensors)
    odd = odd.with_values("x", Values("constant", 0.0)).with_layout("x", Layout(step=(2,)))
    plain, edge = revisits(odd, domain)
    assert (plain.dims, edge.dims) == ({"M": 2, "N": 3000}, {"M": 3, "N": 2049})
    for case in (plain, edge):
        assert (case.dtype, case.grad) == ("float32", ("x",))
        assert (case.tensors["x"].values, case.tensors["x"].layout.step) == (Values(), (2,))


def test_a_revisit_stays_within_the_harness(tmp_path):
    domain = domain_of(tmp_path, "where=lambda M, N: M * N <= 4096 and N % 8 == 0")
    case = nominal_case(domain).with_dims({"M": 1, "N": 3000})
    assert [each.dims for each in revisits(case, domain)] == [case.dims]
