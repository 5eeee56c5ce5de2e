"""The text and the JSON that `fuzzkern strength` prints."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from fuzzkern.strength.mutants import Mutant
from fuzzkern.strength.results import SURVIVED, Outcome, Strength, Trial

_HEADINGS = {
    Outcome.UNREACHED: "survived on lines that no case ran: the harness may be too narrow",
    Outcome.DIFFERED: "survived with different results, which the budget or a waiver allows",
    Outcome.SAME: "survived with the same results in every case: harmless, or no case fits",
    Outcome.UNJUDGED: "set aside, as no case could judge them",
    Outcome.UNCOMPILABLE: "set aside, as they do not compile",
}


def progress_line(results: Sequence[Strength]) -> str:
    tried, chosen = sum(len(r.trials) for r in results), sum(r.chosen for r in results)
    if not chosen:
        return f"fuzzing the unchanged kernels: {sum(r.baseline_cases for r in results)} cases"
    return f"{tried} of {chosen} mutants tried, {sum(r.killed for r in results)} killed"


def strength_text(strength: Strength) -> str:
    if strength.problem:
        return f"{strength.target}: NOT TESTED: {strength.problem}"
    return "\n".join(_lines(strength))


def _lines(strength: Strength) -> Iterator[str]:
    counts, killed = strength.counts, strength.killed
    score = f"killed {killed} of {strength.judged} mutants ({killed / (strength.judged or 1):.0%})"
    yield f"{strength.target}: {score if strength.judged else 'NOT TESTED: no mutant was judged'}"
    tried = f"tried {len(strength.trials)} of {strength.possible} possible mutants"
    yield f"  {tried}, after {strength.baseline_cases} cases of the unchanged kernels"
    if strength.hazardous:
        left = f"{strength.hazardous} more could hang or fault a GPU"
        yield f"  {left}, and are planted only with --device cpu"
    if strength.failing:
        broken = ", ".join(sorted(strength.failing))
        yield f"  the unchanged kernels broke {broken}, which kills nothing; see `fuzzkern run`"
    for outcome, heading in _HEADINGS.items():
        if counts[outcome]:
            yield f"\n  {counts[outcome]} {heading}"
            trials = [(m, t) for m, t in _in_order(strength) if t.outcome is outcome]
            for place, group in itertools.groupby(trials, lambda pair: _place(pair[0])):
                for position, (mutant, trial) in enumerate(group):
                    yield from [f"    {place}  {mutant.lines()[0]}"] * (not position)
                    change = f"{mutant.fault}: {mutant.before} -> {mutant.after}"
                    yield f"      {change}{_remark(trial)}"


def _remark(trial: Trial) -> str:
    parts = [f"{trial.cases} cases"] * (trial.outcome in SURVIVED and trial.cases > 0)
    parts += [trial.detail] * bool(trial.detail)
    return f"  ({'; '.join(parts)})" if parts else ""


def _place(mutant: Mutant) -> str:
    file = os.path.relpath(mutant.edit.file)
    return f"{mutant.edit.file if file.startswith('..') else file}:{mutant.edit.line}"


def _in_order(strength: Strength) -> list[tuple[Mutant, Trial]]:
    def key(pair: tuple[Mutant, Trial]) -> tuple[object, ...]:
        return pair[0].edit.file, pair[0].edit.line, pair[0].edit.column, pair[0].after

    return sorted(strength.trials, key=key)


def strength_json(strength: Strength) -> dict[str, Any]:
    return {
        "target": strength.target,
        "problem": strength.problem or None,
        "baseline": {
            "cases": strength.baseline_cases,
            "passed": strength.baseline_passed,
            "broke": sorted(strength.failing),
        },
        "possible": strength.possible,
        "hazardous": strength.hazardous,
        "killed": strength.killed,
        "survived": strength.judged - strength.killed,
        "set_aside": len(strength.trials) - strength.judged,
        "mutants": [mutant_json(mutant, trial) for mutant, trial in _in_order(strength)],
    }


def mutant_json(mutant: Mutant, trial: Trial) -> dict[str, Any]:
    source, changed = mutant.lines()
    return {
        "file": mutant.edit.file,
        "line": mutant.edit.line,
        "column": mutant.edit.column + 1,
        "function": mutant.function.name,
        "fault": mutant.fault,
        "before": mutant.before,
        "after": mutant.after,
        "source": source,
        "changed_source": changed,
        "outcome": trial.outcome.value,
        "gate": trial.gate or None,
        "detail": trial.detail or None,
        "case": json.loads(trial.case) if trial.case else None,
        "cases": trial.cases,
        "compiles": trial.compiles,
        "seconds": trial.seconds,
    }
