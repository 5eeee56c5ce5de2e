"""Seconds to the first finding of targets whose bugs need large sizes, one run for each.

python -m benchmarks.large_sizes [HARNESS...] [--device cuda] [--seconds S] [--large-gb G]

A run has `fuzzkern run`'s defaults, and ends at its first finding unless --shrink is given. The
default harness is large_pairs.py, where a target without "_bug" in its name has to stay quiet.
"""

import argparse
import os
import time

from benchmarks.common import ROOT, fuzz, zygote_for
from fuzzkern.campaign.fleet import Fleet
from fuzzkern.harness.sources import resolve
from fuzzkern.report.caveats import caveats
from fuzzkern.report.text import headline
from fuzzkern.workers.catalogue import describe
from fuzzkern.workers.settings import Limits, Settings


def measure(source, fleet, options):
    limits = Limits(large=int(options.large_gb * 2**30))
    processes = {"workers": fleet.workers, "compilers": fleet.compilers}
    settings = Settings(options.seed, options.seconds, max_findings=1, limits=limits, **processes)
    started, found = time.monotonic(), []

    def watch(campaign, progress):
        if progress.findings and not found:
            found.append(time.monotonic() - started)
            if not options.shrink:
                campaign.interrupt(0)

    progress = fuzz(source, settings, options.device, watch)
    statistics, ended = progress.targets[0], time.monotonic() - started
    outcome = f"found after {found[0]:.1f} s" if found else "quiet"
    print(f"{source.name}: {outcome}; {statistics.counts['large']} large cases in {ended:.0f} s")
    lines = [*map(headline, progress.findings.values()), *(() if found else caveats(statistics))]
    print("".join(f"    {line}\n" for line in lines), end="", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("harnesses", nargs="*", default=[ROOT / "benchmarks" / "large_pairs.py"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--large-gb", type=float, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", action="store_true")
    options = parser.parse_args()
    zygote = zygote_for(options.device)
    fleet = Fleet([zygote], len(os.sched_getaffinity(0)))
    for harness in options.harnesses:
        for source in resolve(str(harness)):
            for named in [source] if source.name else (t.source for t in describe(zygote, source)):
                measure(named, fleet, options)


if __name__ == "__main__":
    main()
