"""Does a search worker's memory grow?

python -m benchmarks.memory CONTROL [--device cuda] [--cases N] [--seconds S]
"""

import argparse
import os
import statistics
import tempfile

from benchmarks.common import ROOT, fuzz
from fuzzkern.model.verdict import OUTCOMES
from fuzzkern.report.text import explanation
from fuzzkern.workers.settings import Settings
from tests.quality.catalogue import CONTROLS

TARGET = ROOT / "benchmarks" / "memory_target.py"
WARM_UP, WINDOW = 40, 10
"""In samples, which are a second apart."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "control", choices=[control.name for control in CONTROLS], metavar="CONTROL"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", type=int)
    parser.add_argument("--seconds", type=float, default=300)
    options = parser.parse_args()
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ.update(MEMORY_LOG=log.name, MEMORY_CONTROL=options.control)
        progress = fuzz(
            TARGET, Settings(cases=options.cases, seconds=options.seconds), options.device
        )
        samples = [tuple(map(int, line.split())) for line in log][WARM_UP:]
    counts = progress.targets[0].counts
    print(*(f"{counts[name]} {name}," for name in ("cases", *OUTCOMES)), end=" ")
    print(len(progress.findings), "findings", *map(explanation, progress.findings.values()))
    if len(samples) < 2 * WINDOW:
        parser.error("the run was too short to compare its start with its end")
    workers, *columns = zip(*samples, strict=True)
    print(f"{len(set(workers))} worker; medians of the first and last {WINDOW} samples")
    for name, column in zip(("host, resident", "device, reserved"), columns, strict=True):
        first, last = (
            statistics.median(window) / 2**20 for window in (column[:WINDOW], column[-WINDOW:])
        )
        if first:
            print(f"{name}: {first:.0f} MB, then {last:.0f} MB ({last / first - 1:+.1%})")


if __name__ == "__main__":
    main()
