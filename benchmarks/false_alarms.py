"""Fuzzes the correct controls. Any finding is a false alarm.

python -m benchmarks.false_alarms --seconds 60 [--device cuda] [--blind] [NAME ...]
"""

import argparse
import sys
from collections import Counter
from functools import partial

from benchmarks.common import fuzz, jobs, processor
from fuzzkern.model.statistics import REMARK, SCREEN
from fuzzkern.model.verdict import OUTCOMES
from fuzzkern.report.text import explanation
from fuzzkern.workers.settings import Settings
from tests.quality.catalogue import BLIND, BY_NAME, CONTROLS

COLUMNS = (*OUTCOMES, "variants", "rough", "cleared", "unconfirmed")


def search(name, options):
    settings = Settings(seed=options.seed, seconds=options.seconds, cases=options.cases)
    return fuzz(BY_NAME[name].path, settings, options.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=60, help="for each control")
    parser.add_argument("--cases", type=int, help="for each control, within its seconds")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="each gets one core")
    parser.add_argument("--blind", action="store_true", help="only those in tests/quality/blind")
    options = parser.parse_args()
    names = options.names or [
        control.name for control in (BLIND if options.blind else CONTROLS + BLIND)
    ]
    totals, alarms = Counter(), []
    print(f"{processor()}, --device {options.device}\n")
    print(
        f"| control | {' | '.join(COLUMNS)} | false alarms |\n"
        + "| --- " * (len(COLUMNS) + 2)
        + "|"
    )
    with jobs(options.jobs, cores_each=1) as pool:
        for progress in pool.map(partial(search, options=options), names):
            (stats,) = progress.targets
            totals += stats.counts
            alarms += progress.findings.values()
            cells = (
                stats.target,
                *(stats.counts[name] for name in COLUMNS),
                len(progress.findings),
            )
            remark = "" if stats.tested else "NOT TESTED"
            print(f"| {' | '.join(map(str, cells))} |", remark, flush=True)
            for remark, case in stats.noted(REMARK).items():
                print(f"{stats.target}: {remark}: {case}", file=sys.stderr)
            if SCREEN in stats.notes:
                print(f"{stats.target}: {stats.notes[SCREEN]}", file=sys.stderr)
            for alarm in progress.findings.values():
                print(explanation(alarm), alarm.case.dumps(), sep="\n", file=sys.stderr)
    print(f"| all | {' | '.join(str(totals[name]) for name in COLUMNS)} | {len(alarms)} |")
    print(f"\n{totals['undecidable'] / totals['cases']:.2%} of cases wholly undecidable")
    sys.exit(bool(alarms))


if __name__ == "__main__":
    main()
