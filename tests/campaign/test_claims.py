"""What a run may claim: it passes only if the kernel was tested as the harness declares."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

import fuzzkern as fk
from fuzzkern.campaign.progress import Progress
from fuzzkern.fuzzer.declared import beyond_the_search
from fuzzkern.model.executor import ExecResult
from fuzzkern.model.statistics import Statistics
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.report.caveats import caveats
from fuzzkern.report.documents import statistics_json
from fuzzkern.report.text import run_summary
from fuzzkern.triage.triager import Suspect, Triager
from tests.support import case_of, write_harness

DOUBLE = """
{before}
@fk.target(reference=lambda x: {reference}, inputs={{"x": fk.tensor("N", {tensor})}},
           dims={{"N": {sizes}}}, {options})
def double(x):
    return {kernel}
"""


def harness(folder, **parts):
    usual = {
        "before": "",
        "reference": "x * 2",
        "tensor": "",
        "sizes": (1, 64),
        "options": "",
        "kernel": "x * 2",
    }
    return write_harness(folder, DOUBLE.format(**usual | parts))


def summary(progress):
    return "\n".join(caveats(progress.targets[0]))


def vector_target(kernel, reference=lambda x: x * 2, **options):
    inputs, dims = {"x": fk.tensor("N")}, {"N": (1, 64)}
    return fk.target(reference=reference, inputs=inputs, dims=dims, name="t", **options)(kernel)


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        (
            {
                "kernel": "x * 2 if x.dtype != torch.half else int('no')",
                "options": "rejects=ValueError",
            },
            "dtype float16 cannot be exercised: rejected",
        ),
        (
            {"reference": "x * 2 if len(x) != 9 else 1 / 0", "sizes": [4, 5, 6, 7, 8, 9]},
            "N=9 cannot be exercised: invalid",
        ),
        ({"sizes": [4, 9], "options": "where=lambda N: N % 2 == 0"}, "N=9 cannot be exercised"),
        ({"sizes": [4, 2**45]}, "N=35184372088832 cannot be exercised: it needs 131,072.0 GB"),
        (
            {"reference": "x.detach() * 2", "options": "grad=['x']"},
            "the gradient of x cannot be exercised",
        ),
    ],
)
def test_a_declared_thing_that_cannot_run_is_named_and_is_no_pass(fuzz, tmp_path, parts, named):
    progress = fuzz(harness(tmp_path, **parts), cases=60, seed=1)
    assert not progress.findings and not progress.targets[0].tested
    assert f"NOT TESTED: {named}" in summary(progress)


def test_what_a_short_run_has_not_reached_is_named_and_a_longer_one_reaches_it(fuzz, tmp_path):
    file = harness(tmp_path, sizes=list(range(1, 41)))
    short = fuzz(file, cases=1, seed=1)
    assert short.targets[0].tested
    assert "never exercised: dtype float16, dtype bfloat16, N=1, N=2" in summary(short)
    assert statistics_json(short.targets[0])["unexercised"][0]["prevented"] is False
    assert "never exercised" not in summary(fuzz(file, cases=100, seed=1))


def test_listed_dims_that_fit_alone_and_not_together_are_beyond_the_search():
    def domain(**options):
        inputs, dims = {"w": fk.tensor("B V H")}, {"B": (1, 4), "V": [8, 2**17], "H": [8, 2**12]}
        declare = fk.target(reference=lambda w: w, inputs=inputs, dims=dims, name="t", **options)
        return declare(lambda w: w).domain

    assert beyond_the_search(domain()) == [{"V": 2**17, "H": 2**12}]
    assert beyond_the_search(domain(where=lambda V, H: V * H < 2**24)) == []


@pytest.mark.parametrize(
    "before", ["torch.set_grad_enabled(False)", "mode = torch.inference_mode(); mode.__enter__()"]
)
def test_gradients_are_checked_though_the_harness_turns_autograd_off(fuzz, tmp_path, before):
    kernel = "x * 3 - x.detach()"
    file = harness(
        tmp_path, before=before, tensor="range=(1, 2)", kernel=kernel, options="grad=['x']"
    )
    assert [found.gate for found in fuzz(file, cases=1).findings.values()] == ["CMP-02"]


def test_check_compares_gradients_under_no_grad():
    target = vector_target(lambda x: x * 3 - x.detach(), grad=["x"])
    with torch.no_grad(), pytest.raises(AssertionError, match="CMP-02"):
        fk.check(target, {"x": torch.ones(4, requires_grad=True)})


@pytest.mark.parametrize(
    ("target", "x", "why"),
    [
        (vector_target(lambda x: x * 0), torch.full([4], 1e38), "cannot be judged"),
        (
            vector_target(lambda x: x * 2, lambda x: x.detach() * 2, grad=["x"]),
            torch.ones(4, requires_grad=True),
            "no gradient",
        ),
        (
            vector_target(lambda x: x * 2, lambda x: __import__("os").abort()),
            torch.ones(4),
            "outside the kernel",
        ),
    ],
)
def test_check_is_not_silent_about_a_call_that_it_cannot_judge(target, x, why, device):
    if device != "cpu" and "outside" in why:
        pytest.skip("once CUDA has started, the call runs in this process")
    with pytest.raises(fk.UsageError, match=why):
        fk.check(target, {"x": x})


def test_an_upstream_gradient_given_to_check_is_never_ignored():
    arguments = {"x": torch.ones(4)}, [torch.ones(4)]
    with pytest.raises(AssertionError, match="CMP-02"):
        fk.check(vector_target(lambda x: x * 3 - x.detach(), grad=["x"]), *arguments)
    with pytest.raises(fk.UsageError, match="no input requires a gradient"):
        fk.check(vector_target(lambda x: x * 2), *arguments)


def test_check_does_not_pass_for_want_of_the_family_asked_about():
    with pytest.raises(fk.UsageError, match="no family"):
        fk.check(vector_target(lambda x: x * 3), {"x": torch.ones(4)}, only="wrong results")
    with pytest.raises(AssertionError, match="CMP-03:shape"):
        fk.check(vector_target(lambda x: x[1:]), {"x": torch.ones(4)}, only="wrong result")


def test_a_reference_that_makes_nan_from_finite_inputs_gets_a_note_with_the_case(fuzz, tmp_path):
    parts = {"reference": "x.sqrt()", "kernel": "x.sqrt()", "tensor": "range=(-1, 1)"}
    progress = fuzz(harness(tmp_path, **parts), cases=5, seed=1)
    assert progress.targets[0].tested
    assert "makes NaN from finite inputs" in summary(progress) and '"N":64' in summary(progress)
    assert "NaN" not in summary(fuzz(harness(tmp_path), "other", cases=60, seed=1))


def test_a_random_reference_gives_a_note_and_neither_a_finding_nor_a_pass(fuzz, tmp_path):
    dropout = "torch.nn.functional.dropout(x, 0.5)"
    another = "x * 2 * (torch.rand(len(x) + 1)[1:] < 0.5)"
    parts = {"reference": dropout, "kernel": another, "tensor": "range=(1, 2)", "sizes": (40, 64)}
    progress = fuzz(harness(tmp_path, **parts), cases=10, seed=1)
    assert not progress.findings and not progress.targets[0].tested
    assert "note: the reference draws random numbers that the kernel does not share" in summary(
        progress
    )


@pytest.mark.parametrize(
    ("kernel", "looser", "why"),
    [
        ("x * 2 + (len(x) > 40)", {"sizes": (1, 32)}, "does not allow the dims"),
        ("x.abs() * 2", {"tensor": "range=(0, 9)"}, "changed its inputs"),
        ("x * 2 if len(x) < 9 else int('no')", {"options": "rejects=ValueError"}, "its rejects"),
        ("x.mul_(2) * 1", {"options": "inplace=['x']"}, "changed its inplace"),
    ],
)
def test_a_finding_that_passes_under_a_looser_harness_is_not_fixed(
    fuzz, tmp_path, kernel, looser, why
):
    (name,) = fuzz(harness(tmp_path, kernel=kernel), cases=1).findings
    later = fuzz(harness(tmp_path, kernel=kernel, **looser), cases=1)
    assert not later.fixed and later.targets[0].counts["unchecked"] == 1
    assert any(name in warning and why in warning for warning in later.warnings)
    if "sizes" not in looser:
        assert list(fuzz(harness(tmp_path, **looser), cases=1).fixed) == [name]


def test_commands_do_not_take_a_crash_or_narrowed_dims_for_a_fix(fuzz, cli, tmp_path):
    wrong = "x * 2 + (len(x) > 40)"
    (name,) = fuzz(harness(tmp_path, kernel=wrong), "work dir", cases=1).findings
    harness(tmp_path, kernel="1 / 0")
    assert "breaks RUN-01 first" in cli("repro", name, "--bisect", "--device", "cpu", code=125)
    file = harness(tmp_path, kernel=wrong, sizes=(1, 32))
    said = cli("run", "--target", file, "--cases", 5, "--device", "cpu", code=3)
    assert "1 open findings could not be checked" in said


def test_a_target_that_is_not_tested_exits_with_3_and_is_an_error_in_junit(cli, tmp_path):
    file = harness(tmp_path, reference="x * 2 if len(x) > 60 else 1 / 0")
    assert "NOT TESTED" in cli("run", "--target", file, "--cases", 40, "--seed", 1, code=3)
    cli("report", "--format", "junit", "-o", report := tmp_path / "report.xml")
    assert ElementTree.parse(report).getroot().get("errors") == "1"


def test_targets_that_got_no_time_share_one_line(tmp_path):
    targets = [Statistics(f"t{number}", "", {}, {}) for number in range(100)]
    said, _ = run_summary(Progress(targets=targets), tmp_path).splitlines()
    assert said == "NOT TESTED: 100 targets got no case (t0, t1, t2, ...); give the run more time"


@pytest.mark.parametrize(("digest", "cleared", "unconfirmed"), [("same", 1, 0), ("other", 0, 1)])
def test_a_suspect_is_cleared_only_if_the_full_judgement_accepts_the_same_results(
    digest, cleared, unconfirmed
):
    class Passing:
        count = 0

        def run(self, requests):
            return [ExecResult(Verdict("judged", digest="same")) for _ in requests]

    target = vector_target(lambda x: x * 2)
    triager = Triager("t", "", target.domain, {}, {}, Passing(), lambda _: None, lambda _: False)
    overflow = Violation("EXC-01", "minted", "gradient of x", "not finite", backward=True)
    assert triager.take(Suspect(case_of(target), overflow, 1, digest=digest)) is None
    assert (triager.cleared, triager.unconfirmed) == (cleared, unconfirmed)


FALLBACK = """
import triton, triton.language as tl

@triton.jit
def copy(x, y, n):
    at = tl.arange(0, 64)
    tl.store(y + at, tl.load(x + at, at < n), at < n)

def launch(x):
    if {condition}:
        return x * 2
    copy[(1,)](x.contiguous(), y := x.new_empty(len(x)), len(x))
    return y * 2
"""


@pytest.mark.parametrize(("condition", "tested"), [("not x.is_cuda", False), ("x.is_meta", True)])
def test_a_launcher_that_takes_its_cpu_fallback_is_not_tested(fuzz, tmp_path, condition, tested):
    file = harness(tmp_path, before=FALLBACK.format(condition=condition), kernel="launch(x)")
    progress = fuzz(file, cases=3, seed=1)
    assert progress.targets[0].tested == tested
    assert ("its Triton kernels" in summary(progress)) != tested


def test_check_runs_a_triton_kernel_that_the_caller_imported_uninterpreted(tmp_path):
    harness(tmp_path, before=FALLBACK.format(condition="False"), kernel="launch(x) + 1")
    script = "import torch, harness as h; h.fk.check(h.double, {'x': torch.ones(4)}, device='cpu')"
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"AssertionError: CMP-01:value" in done.stderr
