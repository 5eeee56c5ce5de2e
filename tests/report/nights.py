"""Workdirs made without running anything, and the `report` command on them."""

import contextlib
from collections import Counter
from dataclasses import replace

from click.testing import CliRunner

from fuzzkern.cli.main import main
from fuzzkern.model.case import Case
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import GATES
from fuzzkern.model.statistics import Sample, Statistics
from fuzzkern.model.verdict import Violation
from fuzzkern.store.connection import now
from fuzzkern.store.workdir import Workdir

ENVIRONMENT = {"gpu": "A GPU", "torch": "2.11", "triton": "3.6", "timeout": "10", "memory": "1"}
MAP = {"dims": {"M": 2, "N": 3}, "dtype": "float32", "place": "output 0", "measure": "budget"}
MAP |= {"shape": [2, 3], "cell": [1, 1], "rows": ["..5", "n-="], "wrong": 2}
MAP |= {"samples": [{"index": [0, 2], "values": ["1", "2"], "ratio": "1e+06"}]}
EVIDENCE = {
    "statements": "inputs = {}\nupstream = []",
    "code": [{"file": "/gone/k.py", "first": 7, "lines": ["fine", "at_fault"], "marked": 8}],
    "maps": [MAP],
}


def finding(number, target="sum", gate="CMP-03", kind="value", message="wrong", **fields):
    case = Case.from_json({"dims": {"M": 2, "N": number}, "dtype": "float32"})
    violation = Violation(gate, kind, "output 0", message, location="/gone/k.py:8")
    about = (f"{number:08x}", target, f"/gone/k.py:{target}", gate, kind, violation, case, case)
    return Finding(*about, number, (3, 3), minimised=True, environment=ENVIRONMENT, **fields)


@contextlib.contextmanager
def night(path, **targets):
    """One run. Each target is given as its cases and how many of them were judged."""
    path.mkdir(exist_ok=True)
    with contextlib.closing(Workdir(path).database(create=True)) as database:
        run = database.start_run(0, {})
        for name, (cases, judged) in targets.items():
            counts = Counter(dict.fromkeys(GATES.keys() - {"EXC-02"}, judged))
            counts.update(cases=cases, judged=judged, invalid=cases - judged)
            stats = Statistics(name, "", ENVIRONMENT, {"ORD-02": "atomics"}, 60.0, counts, 30)
            database.save_statistics(run, replace(stats, inapplicable={"CMP-02": "no gradients"}))
            for step in range(1, 4):
                database.history.add_sample(name, Sample(run, now(), 20 * step, step, 10 * step))
        with database.transaction():
            yield database
        database.end_run(run)


def two_nights(path):
    """Findings 1 to 7: still failing, fixed since, back again, ignored, fixed earlier, two new."""
    with night(path, sum=(1000, 1000), scan=(10**6, 10**6)) as database:
        for number in (1, 2, 3, 4, 5):
            database.save(finding(number, gate="ORD-01" if number == 4 else "CMP-03"))
        for number in (3, 5):
            database.save(finding(number, status="fixed"))
        database.mark("00000004", "ignored", "by design")
    with night(path, sum=(200, 200), scan=(100, 0)) as database:
        for seen in (finding(2, status="fixed"), finding(3), finding(6)):
            database.save(seen)
        database.save(finding(7, gate="MEM-01", kind="read"))
        database.save_evidence("00000007", EVIDENCE)
    return path


def report(workdir, *arguments, code=0):
    result = CliRunner().invoke(main, ["report", *map(str, arguments), "--workdir", str(workdir)])
    assert result.exit_code == code, (result.output, result.exception)
    return result.output
