"""A cached input is told from a wrong value, in a search too."""

import fuzzkern as fk
from fuzzkern.oracle.examine import Options, examine_case
from tests.support import case_of


def test_a_cached_input_is_found_though_it_adds_little_to_the_result():
    cache = {}

    @fk.target(
        reference=lambda x, bias: x + bias / 2**16,
        inputs={"x": fk.tensor("64"), "bias": fk.tensor("64")},
    )
    def caches_its_bias(x, bias):
        return x + x.new_tensor(cache.setdefault("bias", bias.tolist())) / 2**16

    verdict = examine_case(caches_its_bias, case_of(caches_its_bias), "cpu", Options(final=False))
    assert [(own.gate, own.kind) for own in verdict.violations] == [("ORD-02", "stale")]
