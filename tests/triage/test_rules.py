"""The learner of predicates, against failures that are functions of a case. No kernel runs."""

import json
import random
from dataclasses import replace

import pytest

import fuzzkern as fk
from fuzzkern.model.case import Layout
from fuzzkern.model.cause import Cause
from fuzzkern.model.executor import ExecRequest, ExecResult
from fuzzkern.model.predicate import Clause, Predicate
from fuzzkern.model.rules import Condition, ShapeRule
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.triage.facts import explains, recipe_facts
from fuzzkern.triage.investigation import investigate
from fuzzkern.triage.probing import Prober
from fuzzkern.triage.shape_rules import shape_rule
from tests.support import case_of

TARGET = fk.target(
    reference=lambda x, bias, mode, k: x,
    inputs={
        "x": fk.tensor("M N"),
        "bias": fk.tensor("N", optional=True),
        "mode": fk.choice("sum", "mean", "none"),
        "k": fk.number(1, 300),
    },
    dims={"M": (1, 512), "N": (1, 8192)},
    name="t",
)(lambda x, bias, mode, k: x)
DOMAIN = TARGET.domain
WRONG = Violation("CMP-01", "value", "output 0", "wrong")


class Executor:
    def __init__(self, fails, is_cold=lambda case: False):
        self.fails, self.is_cold, self.count, self.compiled = fails, is_cold, 0, 0

    def run(self, requests):
        (request,) = requests
        case, self.count = request.case, self.count + 1
        if self.is_cold(case):
            if not request.may_compile:
                return [ExecResult(Verdict("invalid"), needs_compile="key")]
            self.compiled += 1
        fails = self.fails(case=case, **case.dims, **case.scalars)
        return [ExecResult(Verdict("judged", (WRONG,) * bool(fails), cost=1.0))]


def learned(smallest, executor):
    def outcome(case, verdict):
        return bool(verdict.violations) if verdict.outcome == "judged" else None

    prober = Prober(DOMAIN, executor, ExecRequest, outcome, 0.0)
    return investigate(DOMAIN, smallest, Verdict("judged"), prober).when


def at(M, N, **scalars):
    case = case_of(TARGET, {"M": M, "N": N})
    return replace(case, scalars={**case.scalars, **scalars})


RULES = {
    "N > 777": (at(1, 778), lambda N, **_: N > 777),
    "N > 64 and N % 64 != 0": (at(1, 65), lambda N, **_: N > 64 and N % 64),
    "N % 7 == 3": (at(1, 3), lambda N, **_: N % 7 == 3),
    "N not a power of two": (at(1, 3), lambda N, **_: N.bit_count() > 1),
    "": (at(1, 1), lambda **_: True),
    "M * N > 4096": (at(1, 4097), lambda M, N, **_: M * N > 4096),
    "N != M": (at(1, 2), lambda M, N, **_: M != N),
    "N < M - 1": (at(3, 1), lambda M, N, **_: N < M - 1),
    "N % k != 0": (at(1, 1, k=2), lambda N, k, **_: N % k),
    "M % 16 != 0 or N % 16 != 0": (at(1, 1), lambda M, N, **_: M % 16 or N % 16),
    "N >= 256 and mode='none'": (
        at(1, 256, mode="none"),
        lambda N, mode, **_: N >= 256 and mode == "none",
    ),
    "M > 1 and bias is not None": (
        at(2, 1),
        lambda M, case, **_: M > 1 and case.tensors["bias"] is not None,
    ),
    "dtype other than float32 and N % 8 != 0": (
        replace(at(1, 1), dtype="float16"),
        lambda N, case, **_: case.dtype != "float32" and N % 8,
    ),
    "x is not 16-byte aligned": (
        at(1, 1).with_layout("x", Layout(offset=1)),
        lambda case, **_: case.tensors["x"].layout.offset % (4 if "32" in case.dtype else 8),
    ),
}


@pytest.mark.parametrize("words", RULES)
def test_a_rule_is_learned_from_few_cases(words):
    smallest, fails = RULES[words]
    when = learned(smallest, executor := Executor(fails))
    assert (str(when), when.is_exact) == (words, True)
    assert executor.count < 330


def test_no_rule_is_stated_for_failures_that_follow_none():
    def fails(case, **_):
        return case == at(1, 1) or random.Random(case.dumps()).random() < 0.5

    assert learned(at(1, 1), Executor(fails)) is None


def test_a_rule_that_holds_one_way_only_says_so():
    def sometimes(N, case, **_):
        return N % 2 and (case.seed == 0 or random.Random(case.seed).random() < 0.6)

    when = learned(at(1, 1), Executor(sometimes))
    assert (when.necessary, when.sufficient) == (True, False)


def test_passes_prove_nothing_where_failures_are_rare_anyway():
    def rarely(case, **_):
        is_unlucky = case.seed == 0 or random.Random(case.seed).random() < 0.1
        return case.dtype == "float32" and is_unlucky

    assert learned(at(1, 1), Executor(rarely)) is None


def test_compiling_stops_at_its_allowance(monkeypatch):
    ticks = iter(range(0, 10**6, 3))
    monkeypatch.setattr("fuzzkern.triage.probing.monotonic", lambda: next(ticks))
    executor = Executor(lambda N, **_: N > 1024, is_cold=lambda case: case.dtype != "float32")
    assert str(learned(at(1, 1025), executor)) == "N > 1024"
    assert executor.compiled == 2


STRIDED = Predicate((Clause((("x has a last stride other than 1",),), "=", True),), (9, 9), (0, 9))


def test_a_cause_explains_a_case_only_as_far_as_it_was_shown_to():
    stepped, sliced = (at(4, 4).with_layout("x", Layout(**{k: (2,)})) for k in ("step", "pad"))

    def answers(when):
        return [explains(Cause(when=when), case, DOMAIN) for case in (stepped, sliced)]

    assert answers(replace(STRIDED, sufficient=True, necessary=True)) == [True, False]
    assert answers(replace(STRIDED, necessary=True)) == [None, False]
    measured = Predicate((Clause((("x holds NaN",),), "=", True),), sufficient=True, necessary=True)
    assert answers(measured) == answers(None) == [None, None]


def test_two_causes_share_a_rule_only_if_both_need_it():
    needed = Cause(when=replace(STRIDED, necessary=True))
    always = Cause(when=Predicate(sufficient=True, necessary=True))
    assert needed.has_rule_of(Cause(when=replace(needed.when, sufficient=True)))
    assert not needed.has_rule_of(Cause(when=replace(STRIDED, sufficient=True)))
    assert not always.has_rule_of(always)
    both = Cause(when=Predicate((*STRIDED.clauses, Clause((("N",),), ">", 8)), necessary=True))
    assert both.has_rule_of(Cause(when=replace(needed.when, sufficient=True)))
    assert not both.has_rule_of(needed)


def test_only_conditions_on_single_dims_make_a_shape_rule():
    def rule(*clauses):
        when = Predicate(clauses, sufficient=True)
        return shape_rule(when, DOMAIN, recipe_facts(at(1, 65), DOMAIN))

    ragged = Clause((("N",),), ">", 64), Clause((("N",),), "!=", 0, 64)
    assert rule(*ragged) == ShapeRule({"N": Condition(65, modulus=64)})
    assert rule(Clause((("-", "M", "N"),), "!=", 0)) is None


def test_a_cause_survives_json_and_an_old_one_loads():
    cause = Cause(("strides",), ("output 0",), when=STRIDED, lines=("a.py:3",), hint="h")
    assert Cause.from_json(json.loads(json.dumps(cause.to_json()))) == cause
    old = {"low": 3, "high": None, "modulus": 4, "remainder": None, "no_power": False}
    stored = {"aspects": [], "places": [], "rule": {"conditions": {"N": old}}, "by_shape": True}
    assert str(Cause.from_json(stored | {"slight": False}).rule) == "N > 2 and N % 4 != 0"
