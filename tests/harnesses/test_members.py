"""The targets of the GLR members, ours and flash-linear-attention's, agree with their kernels."""

import importlib.util
import sys

import pytest
import torch

from fuzzkern.errors import HarnessError
from fuzzkern.harness.loading import load
from fuzzkern.harness.sources import Source
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.reference.expected import Evaluation, run_reference
from tests.support import case_of, verdict_on

OURS = [f"glr_{name}" for name in ("linear_attention", "ssd", "gla", "gated_delta", "kda")]
THEIRS = [f"fla_{name}" for name in ("gdn2", "kda", "gated_delta", "gla")]
needs_fla = pytest.mark.skipif(
    importlib.util.find_spec("fla") is None,
    reason="needs flash-linear-attention: pip install 'fuzzkern[fla-core]'",
)
each_target = pytest.mark.parametrize(
    "name", [*OURS, "glr_rg_lru", *(pytest.param(name, marks=needs_fla) for name in THEIRS)]
)


@each_target
@pytest.mark.parametrize("cuts", [None, (0, 18)], ids=["batch", "packed"])
def test_an_ordinary_case_passes(name, cuts, device):
    (target,) = load(Source(name))
    case = case_of(target, {"B": 3, "T": 7}, dtype="bfloat16", cuts={"cu_seqlens": cuts})
    verdict = verdict_on(target, case, device)
    assert (verdict.outcome, verdict.violations) == ("judged", ())


@pytest.mark.parametrize("name", OURS[1:])
def test_the_witness_for_cumulative_decays_equals_each_reference(name):
    (target,) = load(Source(name))
    cumulative, members = map(importlib.import_module, ("_cumulative", "_members"))
    case = case_of(target, {"B": 3, "T": 25, "K": 3, "V": 2}, cuts={"cu_seqlens": (5, 5)})
    call = build_call(target, case, "cpu")
    expected, witness = run_reference(target, call, float("inf")), Evaluation(target, call)
    results = witness.forward(lambda **inputs: members.as_gdn2(cumulative.chunked, **inputs))
    torch.testing.assert_close(results | witness.backward(expected.dtypes), expected.results)


@pytest.mark.parametrize(
    ("name", "package", "advice"),
    [
        *((name, "fla", r"pip install 'fuzzkern\[fla-core\]'") for name in THEIRS),
        ("lethe_gdn2", "lethe", "github.com/RishiShah99/lethe"),
    ],
)
def test_a_missing_package_is_explained(name, package, advice, monkeypatch):
    for module in [package, *(key for key in sys.modules if key.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(HarnessError, match=advice):
        load(Source(name))
