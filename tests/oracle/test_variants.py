"""The stale and subnormal checks run the reference again. Only its own refusal skips them."""

import pytest
import torch

import fuzzkern as fk
from fuzzkern.model.blame import OwnFailure
from fuzzkern.model.case import Values
from fuzzkern.oracle import variants
from tests.support import broken, case_of, verdict_on

TINY = Values("constant", scale=2.0**-128)


def flushing(reference):
    declare = fk.target(reference=reference, inputs={"x": fk.tensor("8")})
    return declare(lambda x: x * (x.abs() >= 2.0**-126))


@pytest.mark.parametrize("values", [Values(), TINY], ids=["stale", "subnormal"])
def test_an_exception_of_ours_is_no_pass(monkeypatch, values):
    monkeypatch.setattr(variants, "run_reference", lambda *_: 1 / 0)
    target = flushing(lambda x: x * 1)
    with pytest.raises((ZeroDivisionError, OwnFailure)):
        verdict_on(target, case_of(target).with_values("x", values))


@pytest.mark.parametrize(
    ("error", "outcome"), [(ValueError, "judged"), (torch.OutOfMemoryError, "invalid")]
)
def test_a_refusal_of_the_new_values_skips_the_check_and_a_full_device_does_not(error, outcome):
    def reference(x):
        if x[0] > x[-1]:
            raise error("not sorted")
        return x * 1

    target = flushing(reference)
    verdict = verdict_on(target, case_of(target).with_values("x", Values("ramp")))
    assert (verdict.outcome, verdict.violations) == (outcome, ())


def test_a_device_too_full_to_load_our_own_kernels_makes_the_case_invalid(monkeypatch):
    def full(*_):
        raise torch.AcceleratorError("CUDA error: out of memory")

    monkeypatch.setattr("fuzzkern.inputs.build.tensor_values", full)
    target = flushing(lambda x: x * 1)
    verdict = verdict_on(target, case_of(target))
    assert (verdict.outcome, verdict.note) == ("invalid", "out of memory")


def test_flushing_is_found_against_a_reference_with_fixed_dtypes():
    target = flushing(lambda x: x @ torch.eye(8, dtype=torch.float32))
    assert broken(target, case_of(target).with_values("x", TINY)) == ["EXC-02:flushed"]
