"""A long run over several targets, one of which keeps crashing: memory, disk and shares of time.

python -m benchmarks.soak --minutes M --target T... [--workdir DIR] [other options of run]
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import ROOT, processor
from fuzzkern.store.workdir import Workdir

PARTS = 6
SAMPLE_SECONDS = 3


def family_megabytes(supervisor):
    """The supervisor's resident memory, and the proportional memory of all that it has started."""
    total, children = 0, supervisor.children(recursive=True)
    for child in children:
        with contextlib.suppress(psutil.Error):
            total += child.memory_full_info().pss
    return supervisor.memory_info().rss / 2**20, total / 2**20, len(children)


def device_megabytes(supervisor):
    """Of its own processes only."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    pids = {str(child.pid) for child in supervisor.children(recursive=True)}
    try:
        lines = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    except FileNotFoundError:
        return 0
    return sum(
        int(used) for pid, _, used in (line.partition(", ") for line in lines) if pid in pids
    )


def megabytes(folder):
    total = 0
    for file in folder.rglob("*"):
        with contextlib.suppress(OSError):
            total += file.stat().st_size
    return total / 2**20


def soak(options, others, workdir, cache):
    crashing = ROOT / "benchmarks" / "crashing_target.py"
    command = [sys.executable, "-m", "fuzzkern", "run", "--minutes", str(options.minutes)]
    command += ["--target", str(crashing), "--workdir", str(workdir), *others]
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    environment.pop("TRITON_CACHE_DIR", None)
    samples = []
    with subprocess.Popen(command, env=environment) as run, contextlib.suppress(psutil.Error):
        while run.poll() is None:
            if Workdir(workdir).exists:
                family = family_megabytes(supervisor := psutil.Process(run.pid))
                samples.append(
                    (*family, device_megabytes(supervisor), megabytes(workdir), megabytes(cache))
                )
            time.sleep(SAMPLE_SECONDS)
    print(f"\nexit {run.returncode}; {processor()}; the median of each of {PARTS} equal parts")
    names = ("supervisor MB", "workers MB", "processes", "device MB", "workdir MB", "cache MB")
    step = len(samples) // PARTS
    for name, column in zip(names, zip(*samples, strict=True), strict=True):
        parts = (statistics.median(column[at * step : (at + 1) * step]) for at in range(PARTS))
        print(f"{name:14}", *(f"{part:8.1f}" for part in parts), f"  most {max(column):.1f}")
    totals = Workdir(workdir).database().statistics().values()
    for stats in totals:
        share = stats.worker_seconds / sum(each.worker_seconds for each in totals)
        counts = ", ".join(
            f"{stats.counts[name]} {name}" for name in ("judged", "crashes", "recycled")
        )
        print(f"{stats.target:24} {share:6.1%} of the workers' time; {counts}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--workdir", type=Path)
    parser.add_argument("--cache", type=Path, help="Keep compiled kernels under this folder.")
    options, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        workdir, cache = (
            options.workdir or Path(folder, "w"),
            options.cache or Path(folder, "cache"),
        )
        soak(options, others, workdir, cache)


if __name__ == "__main__":
    main()
