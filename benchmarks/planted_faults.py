"""Is each planted fault found in time, under its gate, as one finding?

python -m benchmarks.planted_faults [NAME ...]
"""

import argparse
import sys
import traceback
from functools import partial

from benchmarks.common import fuzz, jobs, processor
from fuzzkern.report.text import shape_of
from fuzzkern.workers.settings import Settings
from tests.quality.catalogue import BY_NAME, FAULTS, passes_one_shape_test

TRIAGE_SECONDS = 30


def search_for(name, options):
    """Keeps fuzzing after the first finding, which gives duplicates their chance."""
    first = []

    def watch(campaign, progress):
        if progress.findings and not first:
            first.append(progress.seconds)
        if first and progress.seconds > first[0] + options.linger:
            campaign.interrupt(grace=TRIAGE_SECONDS)

    settings = Settings(seed=options.seed, seconds=options.seconds, cases=options.cases)
    try:
        progress = fuzz(BY_NAME[name].path, settings, options.device, watch)
    except Exception:
        traceback.print_exc()
        return None, []
    return first[0] if first else None, list(progress.findings.values())


def one_shape_results(names):
    from fuzzkern.backends.devices import prepare

    return [passes_one_shape_test(name, prepare("cpu")) for name in names]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--linger", type=float, default=30, help="seconds after the first finding")
    parser.add_argument("--cases", type=int)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="each gets two cores")
    options = parser.parse_args()
    runnable = (f.name for f in FAULTS if options.device == "cpu" or not f.cpu_only)
    names, good = options.names or list(runnable), 0
    print(f"{processor()}, --device {options.device}\n")
    print("| fault | one-shape test | expected | found | seconds | case | minimised to |")
    print("| --- " * 7 + "|")
    with jobs(options.jobs, cores_each=2) as pool:
        missed_by_one_shape = pool.submit(one_shape_results, names).result()
        results = pool.map(partial(search_for, options=options), names)
        for name, passes, (seconds, found) in zip(names, missed_by_one_shape, results, strict=True):
            right = [f.gate for f in found] == [BY_NAME[name].gate]
            good += right and seconds <= options.seconds
            cells = (
                name,
                "passes" if passes else "fails",
                BY_NAME[name].gate,
                ", ".join(f"{f.gate}:{f.kind}" for f in found) + " **wrong**" * (not right),
                f"{seconds:.1f}" if found else "",
                ", ".join(str(f.found_at_case) for f in found),
                "; ".join(", ".join([shape_of(f), *f.depends_on]) for f in found),
            )
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{good} of {len(names)} found in time, under the expected gate, as one finding")
    sys.exit(good != len(names))


if __name__ == "__main__":
    main()
