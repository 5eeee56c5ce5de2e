"""Who is blamed for a device fault."""

import contextlib
from types import SimpleNamespace

import pytest

import fuzzkern as fk
from fuzzkern.audit.pair_executor import PairExecutor, quick_request
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.sources import Source
from fuzzkern.model.case import Case
from fuzzkern.model.executor import ExecRequest, ExecResult, verdict_of
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.workers.catalogue import describe
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.faults import hang_as_written, pin_fault
from fuzzkern.workers.settings import Limits
from fuzzkern.workers.zygotes import start_zygote
from tests.support import write_harness


def fault(message):
    return Verdict("judged", (Violation("RUN-01", "device", "", message),), device_lost=True)


FIRST, NAMED, SOUND = fault("somewhere"), fault("in a kernel"), Verdict("judged")
PROBED = Verdict("invalid", note="with probes inside", device_lost=True)
REFERENCE = Verdict("invalid", note="the device faulted (in the reference)", device_lost=True)


@pytest.mark.parametrize(
    ("first", "reruns", "expected"),
    [
        (SOUND, [], SOUND),
        (FIRST, [NAMED], NAMED),
        (FIRST, [PROBED, NAMED], NAMED),
        (FIRST, [PROBED, PROBED, SOUND], SOUND),
        (FIRST, [SOUND], FIRST),
        (FIRST, [PROBED] * 4, PROBED),
        (FIRST, [REFERENCE], REFERENCE),
    ],
    ids=["no fault", "kernel", "both", "probes alone", "a race", "no end of probes", "reference"],
)
def test_only_the_kernel_as_written_is_blamed(first, reruns, expected):
    left = list(reruns)

    def run(request):
        return ExecResult(left.pop(0) if request.blocking else first)

    assert pin_fault(run, ExecRequest(case=None)).verdict is expected
    assert not left


@pytest.mark.parametrize(
    ("reruns", "expected"), [([PROBED, SOUND], SOUND), ([NAMED], NAMED), ([REFERENCE], REFERENCE)]
)
def test_an_audit_does_not_hold_a_fault_of_the_probes_against_a_pass(reruns, expected, tmp_path):
    start = SimpleNamespace(zygote=SimpleNamespace(device="cuda"))
    files = SimpleNamespace(reference="", candidate="", harness="", settings="")
    executor, answers = PairExecutor(start, Limits(), tmp_path, files), [FIRST, *reruns]
    executor.plan = SimpleNamespace(dtypes=["float32"])
    executor.ask = lambda *_, **__: {
        "result": ExecResult(answers.pop(0)).to_json(),
        "extensions": False,
        "calls": 0,
    }
    (result,) = executor.run([quick_request(Case({}, "float32"))])
    assert (result.verdict, bool(executor.crashes)) == (expected, expected is NAMED)


GATHERS = """
@fk.target(
    reference=lambda x: x.gather(0, torch.full_like(x, len(x), dtype=torch.long)),
    inputs={"x": fk.tensor("N")},
    dims={"N": (1, 9)},
)
def copies(x):
    return x.clone()
"""


@pytest.mark.gpu
def test_an_index_out_of_range_in_the_reference_is_not_the_kernels_fault(tmp_path):
    with start_zygote("cuda") as zygote:
        (target,) = describe(zygote, Source(str(write_harness(tmp_path, GATHERS))), check=False)
        with contextlib.closing(WorkerExecutor(target, Limits(), None)) as executor:
            verdict = verdict_of(executor, ExecRequest(nominal_case(target.domain)))
    assert (verdict.outcome, verdict.violations) == ("invalid", ())
    assert verdict.blames_reference and verdict.device_lost


def test_a_confirmation_does_not_call_the_kernel_on_a_device_that_is_lost(monkeypatch):
    calls = []
    declare = fk.target(reference=lambda x: x + 1, inputs={"x": fk.tensor("N")}, dims={"N": (1, 9)})
    target = declare(lambda x: calls.append(x))
    monkeypatch.setattr("fuzzkern.executors.examine.is_lost", lambda device: True)
    verdict = verdict_of(InProcessExecutor(target, "cpu"), ExecRequest(nominal_case(target.domain)))
    assert verdict.blames_reference and verdict.device_lost and not calls


HUNG = Verdict("judged", (Violation("RUN-02", "hang", "", ""),))


@pytest.mark.parametrize(("plain", "outcome"), [(HUNG, "judged"), (SOUND, "invalid")])
def test_a_hang_counts_only_if_the_kernel_as_written_hangs(plain, outcome):
    def run(request):
        assert not (request.probes or request.case.delay)
        return ExecResult(plain)

    request = ExecRequest(Case({}, "float32", delay=1))
    verdict = hang_as_written(run, request, ExecResult(HUNG)).verdict
    assert (verdict.outcome, verdict.violations) == (outcome, plain.violations)
