"""Is the cause that triage states for a bug right, on cases that had no part in finding it?

python -m benchmarks.causes [NAME | FILE.py[:TARGET] | FOLDER ...]

With no argument it takes the planted faults. From a file or folder it takes each NAME_bug. Every
bug is fuzzed as `fuzzkern run` would, and the cause of its worst finding is then compared with
the real outcome of fresh cases, half of them failing. docs/causes.md defines the figures.
"""

import argparse
import json
import random
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.common import processor
from fuzzkern.campaign.campaign import Campaign
from fuzzkern.fuzzer import mutate, sizes
from fuzzkern.harness.sources import resolve
from fuzzkern.model import symptoms
from fuzzkern.model.case import Values
from fuzzkern.model.executor import Effort, ExecRequest, When
from fuzzkern.model.severity import Severity
from fuzzkern.store.workdir import Workdir
from fuzzkern.triage.analysis import may_be_hidden
from fuzzkern.triage.facts import recipe_facts
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.settings import Limits, Settings
from fuzzkern.workers.zygotes import start_zygote
from tests.quality.catalogue import BY_NAME, FAULTS

RIGHT, WRONG = 0.95, 0.80
"""A cause is right from the first agreement up, and confidently wrong below the second."""
MOST_RUNS = 2
"""Cases that are run for each one wanted, before a side that cannot be filled is left short."""
MOST_ELEMENTS, MOST_COST = 2**16, 2e5
SEEN_IN_REPEATS = ("ORD-02", "MEM-01", "MEM-02", "OPS-01")
SEED = 20261229


@dataclass
class Outcome:
    fails: bool
    predicted: bool
    hidden: bool = False
    """It passes against the prediction, but fails once its floats are normal random ones."""


class Population:
    """Cases from the search's own generator. Triage's sampler and its seeds are not used.

    Where failures are too rare to fill their half, the rest are crossovers of a fresh case and a
    failing one, starting from the suspect that the search found. The cause is never consulted.
    """

    def __init__(self, finding, target, executor):
        self.finding, self.domain, self.executor = finding, target.domain, executor
        self.at = mutate.Context(self.domain, random.Random(SEED))
        self.most = max(MOST_ELEMENTS, 4 * self.domain.elements(finding.case.dims))
        self.parents, self.seen = [finding.original], {finding.case.dumps()}

    def draw(self, crossed):
        while True:
            case = mutate.fresh(self.at)
            if crossed:
                parent = self.at.rng.choice(self.parents)
                case = mutate.step(mutate.crossover(parent, case, self.at), self.at)
            case = replace(case, seed=self.at.rng.getrandbits(24))
            is_small = self.domain.elements(case.dims) <= self.most
            if (
                is_small
                and sizes.fits(self.domain, case.dims, case.scalars)
                and case.dumps() not in self.seen
            ):
                self.seen.add(case.dumps())
                return case

    def run(self, case):
        """Whether it shows a failure of the finding's family, and its facts. None if unjudged."""
        violation = self.finding.violation
        repeats = When.ALWAYS if violation.gate in SEEN_IN_REPEATS else When.NEVER
        request = ExecRequest(
            case, effort=Effort.SEARCH, repeats=repeats, cost_limit=MOST_COST, facts=True
        )
        (result,) = self.executor.run([request])
        verdict = result.verdict
        self.at.config_count = max(self.at.config_count, verdict.config_count)
        self.at.output_shapes = verdict.output_shapes or self.at.output_shapes
        fails = symptoms.of_family(verdict, self.finding.family) is not None
        if not fails and (verdict.outcome != "judged" or may_be_hidden(violation, verdict)):
            return None
        return fails, recipe_facts(case, self.domain) | dict(result.facts)

    def outcomes(self, half):
        found, when = {True: [], False: []}, self.finding.cause.when
        for number in range(MOST_RUNS * 2 * half):
            if min(map(len, found.values())) >= half:
                break
            is_rare = number >= half and len(found[True]) < min(half, len(found[False]))
            if (answer := self.run(case := self.draw(is_rare))) is None:
                continue
            fails, facts = answer
            self.parents += [case] * fails
            if len(found[fails]) < half:
                predicted = bool(when.holds(facts))
                hidden = predicted and not fails and self.is_hidden(case)
                found[fails].append(Outcome(fails, predicted, hidden))
        return found[True] + found[False]

    def is_hidden(self, case):
        if not self.finding.cause.when.ordinary_values:
            return False
        plain = case
        for name in case.recipes():
            if self.domain.array(name).floating:
                plain = plain.with_values(name, Values())
        return plain != case and (self.run(plain) or [False])[0]


def agreement(outcomes):
    """The mean of the two halves' rates, so that a half which is short still weighs half."""
    sides = [
        [o.predicted == o.fails for o in outcomes if o.fails == side] for side in (True, False)
    ]
    rates = [sum(side) / len(side) for side in sides if side]
    return sum(rates) / len(rates) if rates else 0.0


def claimed(when, outcomes):
    """The agreement with what was claimed: both ways if exact, and else in one direction."""
    if when.is_exact:
        return agreement(outcomes)
    if when.necessary:
        said = [o.predicted for o in outcomes if o.fails]
    else:
        said = [not o.predicted for o in outcomes if not o.fails]
    return sum(said) / len(said) if said else 1.0


def findings_of(target, settings):
    with tempfile.TemporaryDirectory() as folder:
        return list(Campaign([target], settings, Workdir(Path(folder))).run().findings.values())


def measure(harness, zygote, options):
    (target,) = describe_all(zygote, resolve(harness))
    limits = Limits(timeout=options.timeout)
    settings = Settings(seed=options.seed, cases=options.cases, limits=limits, workers=1)
    findings = findings_of(target, settings)
    if all(finding.severity is Severity.MINOR for finding in findings):
        longer = replace(settings, cases=20 * options.cases, max_findings=1)
        findings = findings_of(target, replace(longer, min_severity=Severity.MAJOR))
    row = {"bug": re.split("[/:]", harness)[-1].removesuffix(".py"), "findings": len(findings)}
    row["above_minor"] = sum(f.severity != Severity.MINOR for f in findings)
    if not findings:
        return row | {"kind": "missed"}
    worst = max(findings, key=lambda f: (f.severity or Severity.MAJOR, f.hits))
    cause = worst.cause
    row |= {"gate": f"{worst.gate}:{worst.kind}", "cause": "; ".join(worst.depends_on)}
    row["others"] = tuple(f"{f.severity} {f.gate}: {f.depends_on}" for f in findings if f != worst)
    row |= {"lines": cause.lines, "hint": cause.hint, "declaration": cause.declaration}
    if (when := cause.when) is None:
        return row | {"kind": "no rule"}
    executor = WorkerExecutor(target, limits, None)
    try:
        outcomes = Population(worst, target, executor).outcomes(options.fresh // 2)
    finally:
        executor.close()
    return row | {
        "kind": "exact" if when.is_exact else "one way",
        "failing": sum(o.fails for o in outcomes),
        "passing": sum(not o.fails for o in outcomes),
        "any_values": round(claimed(when, outcomes), 3),
        "as_stated": round(claimed(when, [o for o in outcomes if not o.hidden]), 3),
    }


def harnesses(names):
    for name in names or [fault.name for fault in FAULTS]:
        if name in BY_NAME:
            yield str(BY_NAME[name].path)
        elif (path := Path(name)).exists():
            for file in sorted(path.glob("[!_]*.py")) if path.is_dir() else [path]:
                bugs = re.findall(r"^def (\w+_bug)\(", file.read_text(), re.MULTILINE)
                yield from (f"{file}:{bug}" for bug in bugs)
        else:
            yield name


def summary(rows):
    found = [row for row in rows if row["kind"] != "missed"]
    exact, one_way = ([r for r in found if r["kind"] == kind] for kind in ("exact", "one way"))
    yield f"{len(rows)} bugs, {len(found)} found: {len(exact)} exact rules, {len(one_way)} one way"
    for key, title in (("as_stated", "as stated"), ("any_values", "on any values")):
        right = sum(row[key] >= RIGHT for row in exact)
        wrong = [row["bug"] for row in exact + one_way if row[key] < WRONG]
        yield (
            f"{title}: {right} of {len(exact)} exact rules are right (of {len(found)} bugs),"
            f" and {sum(row[key] >= RIGHT for row in one_way)} of {len(one_way)} one-way rules;"
            f" confidently wrong: {', '.join(wrong) or 'none'}"
        )
    single = sum(row["above_minor"] == 1 for row in found)
    minor = sum(row["above_minor"] == 0 for row in found)
    yield f"{single} of {len(found)} give exactly one finding above minor, and {minor} give none"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--cases", type=int, default=200, help="of the search")
    parser.add_argument("--fresh", type=int, default=200, help="cases on which a cause is judged")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=10.0, help="seconds that make a hang")
    parser.add_argument("--device", default="cpu")
    options, rows = parser.parse_args(), []
    print(f"{processor()}, --device {options.device}")
    with start_zygote(options.device) as zygote:
        for harness in harnesses(options.names):
            rows.append(row := measure(harness, zygote, options))
            print(json.dumps({k: v for k, v in row.items() if v not in ("", ())}), flush=True)
    print("\n".join(summary(rows)))


if __name__ == "__main__":
    main()
