"""The wiring of `lethe_gdn2`, with lethe's own PyTorch stages in place of its Blackwell kernels."""

import pytest

from fuzzkern.errors import HarnessError
from fuzzkern.fuzzer.nominal import completed
from fuzzkern.fuzzer.seeds import seed_cases
from fuzzkern.harness.loading import load
from fuzzkern.harness.sources import Source
from tests.support import broken, case_of, verdict_on

native = pytest.importorskip(
    "lethe.kernels.cute.gdn2_backward", reason="needs lethe from github.com/RishiShah99/lethe"
)
SHORT = {"T": 64}


@pytest.fixture
def target(monkeypatch):
    monkeypatch.setattr(native, "is_available", lambda device=None: True)
    for loader in ("_load_box_kernels", "_load_box_kernels_cw"):
        monkeypatch.setattr(native, loader, lambda: (None, None))
    return load(Source("lethe_gdn2"))[0]


def test_it_needs_blackwell(monkeypatch):
    monkeypatch.setattr(native, "is_available", lambda device=None: False)
    with pytest.raises(HarnessError, match="needs a Blackwell GPU"):
        load(Source("lethe_gdn2"))


@pytest.mark.parametrize(
    ("dtype", "scale", "normalise", "closed"),
    [("float32", None, True, False), ("bfloat16", 1.0, False, True)],
)
def test_ordinary_cases_pass(target, dtype, scale, normalise, closed):
    scalars = {"scale": scale, "use_qk_l2norm": normalise, "stage_b_closed": closed}
    verdict = verdict_on(target, case_of(target, dtype=dtype, scalars=scalars))
    assert (verdict.outcome, verdict.violations) == ("judged", ())


@pytest.mark.parametrize("name", "qkvgbw")
def test_each_gradient_is_judged(target, name, monkeypatch):
    backward = native.native_gdn2_backward

    def halved(*args, **options):
        gradients = backward(*args, **options)
        return gradients._replace(**{f"grad_{name}": getattr(gradients, f"grad_{name}") / 2})

    monkeypatch.setattr(native, "native_gdn2_backward", halved)
    assert broken(target, case_of(target, SHORT, grad=(name,))) == ["CMP-02:value"]


def test_none_is_a_refusal(target):
    """lethe has no kernel for V = 128 where every gate is the same across its channels."""
    (*_, scalar) = (completed(seed, target.domain) for seed in seed_cases(Source("lethe_gdn2")))
    verdict = verdict_on(target, scalar.with_dims({"V": 128}))
    assert verdict.outcome == "rejected"
    assert "returned None" in verdict.note


def test_a_call_without_gradients_is_not_counted_as_judged(target):
    assert verdict_on(target, case_of(target, SHORT, grad=())).outcome == "rejected"
