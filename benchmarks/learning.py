"""Is the search still learning? Prints a target's features over time, and what stays unreached.

python -m benchmarks.learning glr_bwd --device cuda --seconds 300 --workers 4
"""

import argparse

from benchmarks.common import fuzz, processor
from fuzzkern.model.statistics import structures
from fuzzkern.report.text import unreached
from fuzzkern.workers.settings import Settings

FIRST_MARK, GROWTH = 5, 1.4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--compilers", type=int, default=0)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print(f"{processor()}, --device {options.device}\n")
    print("| seconds | structures | cases | features | corpus | unreached |\n" + "| --- " * 6 + "|")
    marks = [FIRST_MARK]

    def show(progress):
        stats = progress.targets[0]
        counts = structures(stats.counts), stats.counts["cases"], stats.features, stats.corpus
        cells = (f"{progress.seconds:.0f}", *counts, len(stats.unreached))
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    def watch(campaign, progress):
        if progress.targets and progress.seconds > marks[-1]:
            marks.append(progress.seconds * GROWTH)
            show(progress)

    given = {name: getattr(options, name) for name in ("seed", "seconds", "workers", "compilers")}
    progress = fuzz(options.target, Settings(**given, grace=0), options.device, watch)
    show(progress)
    print("", *unreached(progress.targets[0]), sep="\n")


if __name__ == "__main__":
    main()
