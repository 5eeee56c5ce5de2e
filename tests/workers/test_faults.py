"""Who is blamed for a device fault."""

from types import SimpleNamespace

import pytest

from fuzzkern.audit.pair_executor import PairExecutor, quick_request
from fuzzkern.model.case import Case
from fuzzkern.model.executor import ExecRequest, ExecResult
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.workers.faults import hang_as_written, pin_fault
from fuzzkern.workers.settings import Limits


def fault(message):
    return Verdict("judged", (Violation("RUN-01", "device", "", message),), device_lost=True)


FIRST, NAMED, SOUND = fault("somewhere"), fault("in a kernel"), Verdict("judged")
PROBED = Verdict("invalid", note="with probes inside", device_lost=True)


@pytest.mark.parametrize(
    ("first", "reruns", "expected"),
    [
        (SOUND, [], SOUND),
        (FIRST, [NAMED], NAMED),
        (FIRST, [PROBED, NAMED], NAMED),
        (FIRST, [PROBED, PROBED, SOUND], SOUND),
        (FIRST, [SOUND], FIRST),
        (FIRST, [PROBED] * 4, PROBED),
    ],
    ids=["no fault", "kernel", "both", "probes alone", "a race", "no end of probes"],
)
def test_only_the_kernel_as_written_is_blamed(first, reruns, expected):
    left = list(reruns)

    def run(request):
        return ExecResult(left.pop(0) if request.blocking else first)

    assert pin_fault(run, ExecRequest(case=None)).verdict is expected
    assert not left


@pytest.mark.parametrize(("reruns", "expected"), [([PROBED, SOUND], SOUND), ([NAMED], NAMED)])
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


HUNG = Verdict("judged", (Violation("RUN-02", "hang", "", ""),))


@pytest.mark.parametrize(("plain", "outcome"), [(HUNG, "judged"), (SOUND, "invalid")])
def test_a_hang_counts_only_if_the_kernel_as_written_hangs(plain, outcome):
    def run(request):
        assert not (request.probes or request.case.delay)
        return ExecResult(plain)

    request = ExecRequest(Case({}, "float32", delay=1))
    verdict = hang_as_written(run, request, ExecResult(HUNG)).verdict
    assert (verdict.outcome, verdict.violations) == (outcome, plain.violations)
