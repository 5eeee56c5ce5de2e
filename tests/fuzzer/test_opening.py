"""The first cases of a timed search."""

import math
import random

import pytest

import fuzzkern as fk
from fuzzkern.fuzzer import mutate
from fuzzkern.fuzzer.nominal import misfit, nominal_case
from fuzzkern.fuzzer.opening import opening
from fuzzkern.model.case import Layout
from tests.quality.catalogue import BLIND, CONTROLS
from tests.support import verdict_on, write_row_sum


def cases_of(target):
    return list(opening(mutate.Context(target.domain, random.Random(0))))


def test_it_keeps_to_the_declaration_and_takes_every_choice_and_dtype():
    inputs = {"x": fk.tensor("M N", contiguous=True, range=(0, 1)), "mode": fk.choice(*"abc")}
    dims = {"M": (1, 10**6), "N": (1, 10**6)}

    @fk.target(reference=lambda x, mode: x, inputs=inputs, dims=dims, where=lambda M, N: N % 8 == 0)
    def copy(x, mode):
        return x.clone()

    cases = cases_of(copy)
    assert cases and not any(misfit(case, copy.domain) for case in cases)
    assert {case.dtype for case in cases} == {*copy.domain.dtypes}
    assert {case.scalars["mode"] for case in cases} == {*"abc"}
    for case in cases:
        recipe = case.tensors["x"]
        assert recipe.layout == Layout(offset=recipe.layout.offset)
        assert all(mark.is_finite for mark in recipe.values.marks)
        assert copy.domain.elements(case.dims) <= 2**15


def test_on_a_cpu_many_dims_are_all_short():
    inputs = {"x": fk.tensor("A B C"), "y": fk.tensor("D E F")}
    dims = dict.fromkeys("ABCDEF", (1, 256))
    target = fk.target(reference=lambda x, y: x, inputs=inputs, dims=dims, name="t")(lambda x, y: x)

    def largest(on_cpu):
        cases = opening(mutate.Context(target.domain, random.Random(0)), on_cpu)
        return max(math.prod(case.dims.values()) for case in cases if not case.is_far)

    assert largest(on_cpu=True) <= 2**14 < largest(on_cpu=False)


def test_it_takes_the_largest_tensor_that_may_be_strided_past_2_to_the_31():
    inputs = {"w": fk.tensor("N"), "x": fk.tensor("M N"), "y": fk.tensor("M N N", contiguous=True)}
    dims = {"M": (1, 8), "N": (1, 8)}
    target = fk.target(reference=lambda w, x, y: x, inputs=inputs, dims=dims, name="t")(
        lambda w, x, y: x
    )
    (far,) = (case for case in cases_of(target) if case.is_far)
    assert {name: r.layout.far for name, r in far.tensors.items()} == {"w": None, "x": 1, "y": None}


@pytest.mark.parametrize("control", (CONTROLS + BLIND)[3::9], ids=lambda entry: entry.name)
def test_a_correct_kernel_passes_it(control, device):
    target = control.load()
    cases = [case for case in cases_of(target) if max(case.dims.values()) < 100]
    assert len(cases) > 3 and nominal_case(target.domain) not in cases
    assert not [v for case in cases for v in verdict_on(target, case, device).violations]


def test_a_timed_search_meets_a_nan_within_its_first_cases(fuzz, tmp_path):
    harness = write_row_sum(tmp_path, "y = torch.where(x.isnan().any(-1), 0, y)")
    progress = fuzz(harness, seconds=60, max_findings=1, cases_past_minor=0)
    assert [finding.found_at_case <= 9 for finding in progress.findings.values()] == [True]
