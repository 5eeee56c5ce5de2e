"""What every user of `Executor` relies on."""

import json
from dataclasses import replace

import pytest

import fuzzkern as fk
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.model.executor import Effort, ExecRequest, ExecResult, When, verdict_of
from fuzzkern.model.trace import BadAccess, KernelId, Launch, Mode, NeedsCompile, Overrun
from fuzzkern.model.verdict import Verdict
from tests.support import case_of


@fk.target(reference=lambda x: x * 2, inputs={"x": fk.tensor("N")}, dims={"N": (1, 8)})
def double(x):
    if len(x) == 3:
        raise NeedsCompile("double", "its key")
    return x * 2


def sent(message):
    return type(message).from_json(json.loads(json.dumps(message.to_json())))


def test_requests_and_results_cross_a_process():
    request = ExecRequest(case_of(double), effort=Effort.SEARCH, repeats=When.IF_NEW, arch=True)
    assert sent(request) == request and sent(request).repeats is When.IF_NEW
    stray = BadAccess("read", "k", "k.py", 1, "tl.load(x)", "x", 9, (0, 0, 0))
    overrun = Overrun("shared", "k", 2, 1)
    launch = Launch(KernelId("triton", "k"), Mode.INSTRUMENTED, frozenset("a"), stray, overrun)
    result = ExecResult(Verdict("judged"), frozenset("a"), (launch,), starved=True)
    with_handle = replace(launch, kernel=KernelId("triton", "k", sent))
    again = sent(replace(result, launches=(with_handle,)))
    assert replace(again, verdict=result.verdict) == result and again.verdict.outcome == "judged"


def test_a_case_that_needs_the_compiler_does_not_abort_its_batch():
    requests = [ExecRequest(case_of(double, {"N": size})) for size in (2, 3, 4)]
    results = InProcessExecutor(double, "cpu").run(requests)
    assert [result.needs_compile for result in results] == [None, "its key", None]
    assert [result.verdict.outcome for result in results] == ["judged", "invalid", "judged"]


@pytest.mark.parametrize("is_new", [False, True])
def test_the_executor_decides_what_is_new(is_new):
    executor = InProcessExecutor(double, "cpu", is_new=lambda: is_new)
    verdict = verdict_of(executor, ExecRequest(case_of(double), repeats=When.IF_NEW))
    assert ("repeats" in verdict.exercised) == is_new


def test_a_fresh_process_is_never_silently_refused():
    with pytest.raises(ValueError, match="fresh_process"):
        InProcessExecutor(double, "cpu").run([ExecRequest(case_of(double), fresh_process=True)])
