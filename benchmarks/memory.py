"""Does a search worker's memory grow?

python -m benchmarks.memory [--device cuda] [--cases N] [--seconds S]
"""

import argparse
import shutil
import statistics
import subprocess

import psutil

from benchmarks.common import ROOT, fuzz
from fuzzkern.engine.settings import Settings

TARGET = f"{ROOT / 'benchmarks' / 'throughput_targets.py'}:softmax"
SAMPLE_EVERY = 1000
WARM_UP = 20_000


def device_megabytes(pid):
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = subprocess.check_output(query, text=True).splitlines() if shutil.which(query[0]) else []
    return sum(int(used) for own, used in (row.split(",") for row in rows) if int(own) == pid)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", type=int, default=500_000)
    parser.add_argument("--seconds", type=float)
    options = parser.parse_args()
    samples, workers = [], set()

    def watch(_, progress):
        cases = progress.targets[0].counts["cases"] if progress.targets else 0
        if progress.searching and cases >= WARM_UP + len(samples) * SAMPLE_EVERY:
            family = psutil.Process().children(recursive=True)
            worker = max(family, key=lambda own: own.cpu_times().user)
            workers.add(worker.pid)
            samples.append((worker.memory_info().rss / 2**20, device_megabytes(worker.pid)))

    settings = Settings(cases=options.cases, seconds=options.seconds)
    cases = fuzz(TARGET, settings, options.device, watch).targets[0].counts["cases"]
    print(f"{cases} cases in {len(workers)} worker; medians of the first and last ten samples")
    for name, column in zip(("host", "device"), zip(*samples, strict=True), strict=True):
        first, last = statistics.median(column[:10]), statistics.median(column[-10:])
        if first:
            print(f"{name}: {first:.0f} MB, then {last:.0f} MB ({last / first - 1:+.1%})")


if __name__ == "__main__":
    main()
