"""How many cases does it take to find a fault, with guidance and without?

python -m benchmarks.guidance --seeds 10 --jobs 2
"""

import argparse
import itertools
import statistics
from functools import partial

from benchmarks.common import ROOT, fuzz, jobs, processor
from fuzzkern.workers.settings import Settings

FAULTS = sorted((ROOT / "benchmarks" / "nested").glob("[!_]*.py"))


def cases_to_find(trial, cap):
    """A search that reaches the cap counts as the cap, which understates what it needs."""
    path, guided, seed = trial

    def stop_at_first(campaign, progress):
        if progress.findings:
            campaign.interrupt(grace=0)

    progress = fuzz(
        path, Settings(seed=seed, cases=cap, guided=guided, repeat_share=0), watch=stop_at_first
    )
    return min((finding.found_at_case for finding in progress.findings.values()), default=cap)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--cap", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", choices=["guided", "blind"])
    options = parser.parse_args()
    faults = [path for path in FAULTS if path.stem.startswith(tuple(options.prefixes))]
    modes = (options.only == "guided",) if options.only else (True, False)
    trials = list(itertools.product(faults, modes, range(options.seeds)))
    print(f"{processor()}; geometric means of {options.seeds} seeds, capped at {options.cap}\n")
    names = "".join(f" {'guided' if mode else 'blind'} | at the cap |" for mode in modes)
    print(f"| fault |{names}\n" + "| --- " * (1 + 2 * len(modes)) + "|")
    ratios = {"nested": [], "flat": []}
    with jobs(options.jobs, cores_each=1) as pool:
        results = pool.map(partial(cases_to_find, cap=options.cap), trials)
        for path in faults:
            counts = [list(itertools.islice(results, options.seeds)) for _ in modes]
            means = [statistics.geometric_mean(cases) for cases in counts]
            cells = (
                f"{m:.0f} | {cases.count(options.cap)}"
                for m, cases in zip(means, counts, strict=True)
            )
            print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)
            ratios["flat" if path.stem.startswith("flat") else "nested"].append(
                means[-1] / means[0]
            )
    for kind, samples in ratios.items():
        if samples and not options.only:
            print(f"{kind}: blind needs {statistics.geometric_mean(samples):.2f} times the cases")


if __name__ == "__main__":
    main()
