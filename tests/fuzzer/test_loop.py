"""The fuzzing loop, with a stand-in executor and no process."""

import random
from collections import Counter
from unittest.mock import Mock

import fuzzkern as fk
from fuzzkern.fuzzer import mutate, sources
from fuzzkern.fuzzer.battery import carry_sweep
from fuzzkern.fuzzer.feedback import Feedback
from fuzzkern.fuzzer.loop import FuzzLoop
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.fuzzer.state import SearchState
from fuzzkern.model.case import Layout
from fuzzkern.model.executor import ExecResult
from fuzzkern.model.trace import Trace
from fuzzkern.model.verdict import Verdict


@fk.target(reference=lambda x: x, inputs={"x": fk.tensor("N")}, dims={"N": (1, 64)})
def copy(x):
    return x


FIRST, SECOND = (nominal_case(copy.domain).with_dims({"N": size}) for size in (5, 6))
JUDGED = ExecResult(Verdict("judged"))


def search(answer, steps, corpus=None, is_busy=lambda ran: False):
    """Starts from FIRST and SECOND. Returns the cases that were executed, and the state."""
    job = {"starts": [FIRST.dumps(), SECOND.dumps()], "corpus": corpus or {}, "learned": {}}
    job |= {"exercised": (), "repeat_share": 0.1}
    job |= dict.fromkeys(("guided", "may_compile", "may_cut_calls"), True)
    feedback, context = Feedback(Mock(branches=set)), mutate.Context(copy.domain, random.Random(0))
    reporter = Mock(fetch_corpus=dict, take_compiled=list)
    state, ran = SearchState(job, context, feedback, reporter, "cpu"), []

    state.costs.far_must_wait = lambda: is_busy(ran)

    def run(requests):
        ran.extend(request.case for request in requests)
        return [answer(ran, feedback)]

    loop = FuzzLoop(state, Mock(run=run))
    for _ in range(steps):
        loop.test(loop.draw(b"", None))
    return ran, state


def test_a_carry_sweep_follows_the_starting_cases_and_comes_before_any_draw():
    def loops(ran, feedback):
        feedback.inspect(Trace(features={"kernel:trips:2"}))
        return JUDGED

    sweep = list(carry_sweep(FIRST, copy.domain))
    ran, state = search(loops, len(sweep) + 3)
    assert sweep and [case.dumps() for case in ran[:-1]] == [
        case.dumps() for case in (FIRST, SECOND, *sweep)
    ]
    assert Counter(call.args[0] for call in state.reporter.send.mock_calls)["entry"] == 1


def test_a_starting_case_that_needs_the_compiler_is_not_counted_and_is_tried_again():
    cold = ExecResult(Verdict("invalid"), needs_compile="key")
    ran, state = search(lambda ran, _: cold if len(ran) == 1 else JUDGED, 3)
    assert (ran, state.cases) == ([FIRST, SECOND, FIRST], 2)
    assert [call.args[1] for call in state.reporter.needs_compile.mock_calls] == ["key"]


def test_a_far_starting_case_waits_while_another_process_has_the_memory(monkeypatch):
    monkeypatch.setattr(sources, "_RETRY_EVERY_SECONDS", 0)
    monkeypatch.setitem(globals(), "SECOND", SECOND.with_layout("x", Layout(far=0)))

    ran, _ = search(lambda *_: JUDGED, 6, is_busy=lambda ran: len(ran) < 4)
    assert ran.index(SECOND) == 4
    monkeypatch.setattr(sources, "_MOST_BLOCKED_SECONDS", 0)
    assert SECOND in search(lambda *_: JUDGED, 3, is_busy=lambda ran: True)[0]


def test_a_restored_entry_gives_the_engine_its_features_and_is_not_run():
    kept = FIRST.with_dims({"N": 7})
    ran, state = search(lambda *_: JUDGED, 2, {kept.dumps(): ["branch"]})
    assert ran == [FIRST]
    assert state.feedback.engine.report.mock_calls[0].args == (["branch"],)


def test_cold_cases_move_to_compiled_structures_and_stay_large():
    @fk.target(reference=lambda x: x, inputs={"x": fk.tensor("N")}, dims={"N": (1, 4096)})
    def wide(x):
        return x

    nominal, ran = nominal_case(wide.domain), []

    def is_warm(case):
        is_plain = case.tensors["x"].layout == nominal.tensors["x"].layout
        return case.dtype == "float32" and case.dims["N"] % 16 == 0 and is_plain

    def run(requests):
        ran.append(requests[0].case)
        return [JUDGED if is_warm(ran[-1]) else ExecResult(Verdict("invalid"), needs_compile="key")]

    job = {"starts": [nominal.dumps()], "corpus": {}, "learned": {}, "exercised": ()}
    job |= {"repeat_share": 0.1, "guided": True, "may_compile": False, "may_cut_calls": True}
    feedback, context = Feedback(Mock(branches=set)), mutate.Context(wide.domain, random.Random(0))
    reporter = Mock(fetch_corpus=dict, take_compiled=list)
    loop = FuzzLoop(SearchState(job, context, feedback, reporter, "cpu"), Mock(run=run))
    for _ in range(600):
        loop.test(loop.draw(b"", None))
    warm, cold = [case for case in ran if is_warm(case)], [c for c in ran if not is_warm(c)]

    def large_share(cases):
        return sum(case.dims["N"] > 512 for case in cases) / len(cases)

    assert len(warm) > len(ran) / 4
    assert large_share(warm) > 0.8 * large_share(cold) > 0
    assert len({case.tensors["x"].values for case in warm}) > 20
