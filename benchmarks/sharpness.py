"""Does the search expose small errors in a reduction that is fixed at length 4,096?

python -m benchmarks.sharpness [--device cuda]
"""

import argparse
import sys

from benchmarks.common import ROOT, fuzz
from fuzzkern.workers.settings import Settings

HARNESS = ROOT / "tests" / "quality" / "long_sums.py"
NAMES = ("dropped_element", "tf32_operands", "relative_error", "half_accumulator")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=5)
    options, missed = parser.parse_args(), False
    print("| error | gates | first case, for each seed |\n" + "| --- " * 3 + "|")
    for name in NAMES:
        settings = (Settings(seed=n, seconds=30, max_findings=1) for n in range(options.seeds))
        runs = [fuzz(f"{HARNESS}:{name}", seeded, options.device).findings for seeded in settings]
        found = [finding for run in runs for finding in run.values()]
        missed |= not all(runs)
        gates = ", ".join(sorted({f"{f.gate}:{f.kind}" for f in found}))
        print(f"| {name} | {gates} | {', '.join(str(f.found_at_case) for f in found)} |")
    sys.exit(missed)


if __name__ == "__main__":
    main()
