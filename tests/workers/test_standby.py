"""Workers that start ahead of need, and the slots that triage's workers share."""

import contextlib
import math
import time

import psutil
import pytest

from fuzzkern.harness.sources import resolve
from fuzzkern.model.executor import ExecRequest, OutOfTime, verdict_of
from fuzzkern.workers import preparation
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.executor import WorkerExecutor, WorkerSlots
from fuzzkern.workers.settings import Limits
from tests.support import case_of, write_harness

HARNESS = """
    calls = []

    @fk.target(reference=lambda x: -x, inputs={"x": fk.tensor("N")}, dims={"N": (1, 9)})
    def negate(x):
        calls.append(1)
        print("call", len(calls), "in", os.getpid())
        return -x
"""


def standing_by(zygote):
    """The processes of its two waiting workers."""
    deadline = time.monotonic() + 60
    while len(waiting := zygote._standby._waiting) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    return [each.worker._process for each in waiting]


def test_a_worker_that_stood_by_is_fresh_and_has_its_log_and_none_is_left(zygote, tmp_path):
    log = tmp_path / "log"
    with zygote.standing_by() as ahead:
        (target,) = describe_all(ahead, resolve(str(write_harness(tmp_path, HARNESS))))
        request = ExecRequest(case_of(target), fresh_process=True)
        with contextlib.closing(WorkerExecutor(target, Limits(), log)) as executor:
            for _ in range(2):
                first = standing_by(ahead)[0]
                assert verdict_of(executor, request).outcome == "judged"
                executor.close()
                assert f"call 1 in {first.pid}\n" in log.read_text()
            standing_by(ahead)[0].kill()
            time.sleep(0.2)
            assert verdict_of(executor, request).outcome == "judged"
        left = standing_by(ahead)
    assert not psutil.wait_procs(left, timeout=10)[1]


def test_preparing_runs_its_cases_without_error_until_the_worker_is_wanted(monkeypatch):
    monkeypatch.setattr(preparation.devices, "activate", lambda device: None)
    answers = iter([False] * 4 + [True, None])
    preparation.prepare("cpu", answers.__next__)
    assert list(answers) == [None]
    assert preparation.prepare("cpu", lambda: False)


def test_urgent_work_gets_a_worker_while_every_slot_is_taken_and_gives_it_back(zygote, tmp_path):
    (target,) = describe_all(zygote, resolve(str(write_harness(tmp_path, HARNESS))))
    slots, request = WorkerSlots(1, reserve=1), ExecRequest(case_of(target))
    shrinking, confirming = (WorkerExecutor(target, Limits(), None, slots) for _ in range(2))
    with contextlib.closing(shrinking), contextlib.closing(confirming):
        verdict_of(shrinking, request)
        confirming.deadline = lambda: math.inf
        with confirming.urgently():
            assert verdict_of(confirming, request).outcome == "judged"
        confirming.deadline = lambda: 0
        assert not slots.is_in_reserve
        with pytest.raises(OutOfTime):
            verdict_of(confirming, request)
