"""Runs a call that was right again, in the two other states that Triton's autotuner can be in.

A process's first call with a key makes trial runs on the caller's tensors. A later call gets the
config kept for its key, whatever its other arguments are. Neither may change the answer.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace

from fuzzkern.executors.staleness import Compare
from fuzzkern.model.tuning import Choice, TunedArgument, Tuning, recent_choices
from fuzzkern.model.verdict import Violation
from fuzzkern.oracle import gates
from fuzzkern.runtime.kernel import Run, Runner
from fuzzkern.runtime.repeats import differing

_TRIAL_ALLOWANCE = 4
"""A trial is a second launch, and its config may have much smaller blocks."""


def with_tuning(runner: Runner, seen: gates.Observation, compare: Compare) -> gates.Observation:
    """Adds what the autotuner spoils. Only a call that was repeated gets trial runs.

    Raises TooCostly if they pass the allowance, so that the case does not count as judged.
    """
    usual, choices = seen.run, seen.run.trace.choices
    if not choices or usual.error or usual.trace.strayed(runner.target.waive) or seen.mismatches:
        return seen
    allowance = runner.allowance * _TRIAL_ALLOWANCE
    reruns = _Reruns(replace(runner, allowance=allowance), usual, compare)
    found = None
    if seen.repeats and any(choice.has_trials for choice in choices.values()):
        found = _first_call(reruns)
    for key, choice in choices.items():
        if not found and (kept := recent_choices.unsuitable(key, choice)):
            found = _later_call(reruns, key, kept)
    if found is None:
        return seen
    return replace(seen, run=replace(usual, device_lost=reruns.latest.device_lost), tuning=(found,))


class _Reruns:
    def __init__(self, runner: Runner, usual: Run, compare: Compare) -> None:
        self._runner, self.usual, self._compare = runner, usual, compare
        self.latest = usual

    def symptom(self, tuning: Tuning) -> Violation | None:
        """The first thing that is wrong with a run in this state."""
        runner, conditions = self._runner, replace(self.usual.conditions, tuning=tuning)
        # A config that was not meant for these arguments may stray, which probes can stop.
        run = runner.first_run(conditions, False) if tuning.kept else runner.run(conditions)
        self.latest = run
        if isinstance(run.error, runner.target.rejects) and not tuning.kept:
            return None
        seen = gates.Observation(runner.target, runner.call, runner.expected, run)
        if run.results and run.error is None and differing(self.usual, run):
            comparison = self._compare(runner.call, runner.expected, run)
            seen = replace(seen, mismatches=tuple(comparison.mismatches))
        known = {
            (v.gate, v.kind) for v in _violations(replace(seen, run=self.usual, mismatches=()))
        }
        return next((v for v in _violations(seen) if (v.gate, v.kind) not in known), None)


def _violations(seen: gates.Observation) -> list[Violation]:
    return [v for v in gates.violations(seen) if not v.waiver(seen.target.waive)]


def _first_call(reruns: _Reruns) -> Violation | None:
    symptom = reruns.symptom(Tuning(trials=True))
    if symptom is None:
        return None
    if reruns.latest.device_lost:
        return replace(symptom, message=f"with the autotuner's trial runs: {symptom.message}")
    if reruns.symptom(Tuning()):
        return symptom  # It comes and goes with no trial run as well.

    def spoils(undone: set[TunedArgument]) -> bool:
        return reruns.symptom(Tuning(trials=True, undone=frozenset(undone))) is not None

    spoils(set())
    changed = reruns.latest.trace.left_by_trials
    cause = "the autotuner's trial runs or its hooks spoil it"
    if changed and not spoils({*changed}):
        kernel, name = culprit = _bisect([*changed], lambda left: spoils(changed.keys() - left))
        remedy = "reset_to_zero" if changed[culprit] else "restore_value"
        cause = f"the autotuner's trial runs leave {name} of {kernel} changed; it needs {remedy}"
    elif symptom.gate == "MEM-01" or symptom.kind in ("promise", "assert"):
        return None  # The trial config's own bug, which the cases that choose it will show.
    message = f"on the first call with a key, {cause}: {symptom.message}"
    return _restated(symptom, "trials", message)


def _bisect(
    suspects: list[TunedArgument], is_enough: Callable[[list[TunedArgument]], bool]
) -> TunedArgument:
    while len(suspects) > 1:
        half = len(suspects) // 2
        suspects = suspects[:half] if is_enough(suspects[:half]) else suspects[half:]
    return suspects[0]


def _later_call(reruns: _Reruns, key: Hashable, kept: Choice) -> Violation | None:
    symptom = reruns.symptom(Tuning(kept={key: kept}))
    if symptom is None:
        return None
    now = reruns.usual.trace.choices[key].unkeyed
    others = {name: value for name, value in kept.unkeyed.items() if now.get(name) != value}
    scalars = {name: value for name, value in others.items() if not isinstance(value, list)}
    changes = [
        f"{name} (then {was}, now {now.get(name)})" for name, was in (scalars or others).items()
    ]
    lacking = " or ".join(changes) or "what pruning reads"
    message = (
        f"{kept.kernel} runs with the config that its autotuner kept from an earlier call"
        f" ({kept.config.kwargs}), since `key` lacks {lacking}: {symptom.message}"
    )
    return _restated(symptom, "key", message)


def _restated(symptom: Violation, kind: str, message: str) -> Violation:
    return Violation(
        "ORD-02", kind, symptom.place, message, location=symptom.location, backward=symptom.backward
    )
