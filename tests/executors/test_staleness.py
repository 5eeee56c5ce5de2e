"""A cached input is told from a wrong value, in a search too."""

import pytest

import fuzzkern as fk
from fuzzkern.model.case import Layout
from fuzzkern.model.executor import Effort
from tests.support import broken, case_of, verdict_on


def test_a_cached_input_is_found_though_it_adds_little_to_the_result():
    cache = {}

    @fk.target(
        reference=lambda x, bias: x + bias / 2**16,
        inputs={"x": fk.tensor("64"), "bias": fk.tensor("64")},
    )
    def caches_its_bias(x, bias):
        return x + x.new_tensor(cache.setdefault("bias", bias.tolist())) / 2**16

    verdict = verdict_on(caches_its_bias, effort=Effort.SEARCH)
    assert [(v.gate, v.kind) for v in verdict.violations] == [("ORD-02", "stale")]


def normalised(kernel):
    spec = fk.tensor("4 16", transform=lambda x: x.softmax(-1).sort().values)

    def reference(x):
        assert (x.diff() >= 0).all()
        return x.cumsum(-1)

    return fk.target(reference=reference, inputs={"x": spec})(kernel)


@pytest.mark.parametrize("layout", [Layout(), Layout(broadcast=(1,))])
def test_an_input_with_a_transform_gets_new_values_that_the_transform_made(layout):
    cache = {}
    caches = normalised(lambda x: x.new_tensor(cache.setdefault("x", x.tolist())).cumsum(-1))
    case = case_of(caches).with_layout("x", layout)
    assert broken(caches, case) == ["ORD-02:stale"]
    assert not broken(normalised(lambda x: x.cumsum(-1)), case)
