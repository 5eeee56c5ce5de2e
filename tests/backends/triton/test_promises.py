"""`tl.assume`, `tl.device_assert` and hints, in the interpreter and in probes."""

import runpy

import pytest
import torch
import triton
import triton.language as tl

import fuzzkern as fk
from tests.backends.triton.test_probes import HERE, in_subprocess
from tests.support import case_of, verdict_on

promising = runpy.run_path(str(HERE / "promising.py"), run_name="promising")
LAUNCHES = promising["LAUNCHES"]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("cpu", marks=pytest.mark.interpreter),
        pytest.param("simulated", marks=pytest.mark.interpreter),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def seen(request):
    if request.param == "simulated":
        return in_subprocess("promising.py", interpret=False)
    return {name: promising["observe"](name, request.param) for name in LAUNCHES}


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_false_promise_is_named_with_its_line_and_a_true_one_is_not(seen, name):
    assert seen[name]["feedback"] in (["probes"], ["interpreter"])
    builtin, source, _, may_fault = seen[name]["false"] or (None, "", None, False)
    assert builtin == LAUNCHES[name][0]
    if builtin:
        assert ("assert limit" if name == "assert" else f"tl.{builtin}(") in source
        assert may_fault == (builtin not in ("assume", "device_assert"))


def test_the_program_that_breaks_a_promise_is_named(seen):
    assert seen["assume"]["false"][2] == [1, 0, 0]


@triton.jit
def double_rows(x, out, n, BLOCK: tl.constexpr):
    tl.device_assert(n != 7)
    at = tl.multiple_of(tl.program_id(0) * n, 4) + tl.arange(0, BLOCK)
    live = tl.arange(0, BLOCK) < n
    tl.store(out + at, tl.load(x + at, live) * (2 + (n == 5)), live)


def rows(debug=False, **options):
    @fk.target(
        reference=lambda x: x * 2,
        inputs={"x": fk.tensor("M N", contiguous=True)},
        dims={"M": (1, 4), "N": (2, 8)},
        dtypes=["float32"],
        **options,
    )
    def kernel(x):
        double_rows[(len(x),)](x, out := torch.empty_like(x), x.shape[1], 8, debug=debug)
        return out

    return kernel


def violations(target, device, **dims):
    return verdict_on(target, case_of(target, dims), device).violations


def test_a_false_promise_breaks_a_gate_at_its_line(device):
    assert violations(rows(), device, M=2, N=8) == ()
    (false,) = violations(rows(), device, M=2, N=6)
    assert (false.gate, false.kind, false.tolerance_free) == ("RUN-01", "promise", True)
    assert false.location == f"{__file__}:{double_rows.fn.__code__.co_firstlineno + 3}"
    assert "program (1, 0, 0)" in false.message


@pytest.mark.parametrize("debug", [False, True])
def test_a_failed_assertion_is_one_violation_and_spares_the_device(debug, device):
    target = rows(debug)
    verdict = verdict_on(target, case_of(target, {"M": 1, "N": 7}), device)
    assert [(v.gate, v.kind) for v in verdict.violations] == [("RUN-01", "assert")]
    assert not verdict.device_lost


@pytest.mark.interpreter
def test_values_are_still_judged_where_a_false_promise_is_waived():
    target = rows(waive={"RUN-01:promise": "never vectorised"})
    assert violations(target, "cpu", M=2, N=6) == ()
    assert [v.gate for v in violations(target, "cpu", M=2, N=5)] == ["CMP-01"]
