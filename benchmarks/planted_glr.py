"""Plants faults in copies of the GDN-2 kernels, one a copy, and times `fuzzkern run` on each.

python -m benchmarks.planted_glr [NAME ...] [--device cuda] [--jobs 4] [--warm 0]

The time runs from the command's start to its first confirmed finding. The sound kernels are fuzzed
first: that must find nothing, and it warms the compile cache, as earlier runs would have.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.common import ROOT, jobs, processor
from benchmarks.glr_faults import FAULTS
from fuzzkern.store.workdir import Workdir

FOUND = re.compile(r"\[[\d:]+\] found (\w+)")


def first_finding(target, seconds, options, fault=None, seed=None):
    """Seconds until a finding and the finding, or None and None."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for part in ("fuzzkern", "harnesses", "seeds"):
            shutil.copytree(ROOT / part, root / part)
        if fault:
            fault.plant(root)
        command = [sys.executable, "-u", "-m", "fuzzkern", "run", "--target", target]
        command += ["--seconds", str(seconds), "--device", options.device, "--workdir", "crashes"]
        command += ["--seed", str(options.seed if seed is None else seed)]
        started, elapsed, lines = time.monotonic(), None, []
        with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout:
                lines.append(line)
                if elapsed is None and (found := FOUND.match(line)):
                    elapsed, name = time.monotonic() - started, found[1]
                    run.terminate()
        if options.keep:
            kept = options.keep / (fault.name if fault else f"{target}.{seed}")
            shutil.copytree(root / "crashes", kept, dirs_exist_ok=True)
            (kept / "output.txt").write_text("".join(lines))
        if elapsed is None:
            if run.returncode:
                raise RuntimeError(f"{target} exited with {run.returncode}:\n{''.join(lines)}")
            return None, None
        return elapsed, Workdir(root / "crashes").database().finding(name)


def search_for(fault, options):
    return first_finding(fault.target, options.seconds, options, fault)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--warm", type=float, default=60, help="seconds on the sound kernels")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--cores", type=int, default=3, help="for each job")
    parser.add_argument("--keep", type=Path, help="a folder for each run's workdir and output")
    options = parser.parse_args()
    if unknown := set(options.names) - {fault.name for fault in FAULTS}:
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    faults = [fault for fault in FAULTS if fault.name in options.names or not options.names]
    targets, good = sorted({fault.target for fault in faults}), 0

    cores = len(os.sched_getaffinity(0))
    print(f"{processor()}, {cores} cores, --device {options.device}, --jobs {options.jobs}\n")
    with jobs(options.jobs, cores_each=options.cores) as pool:
        seeds = range(max(options.jobs, len(targets)) if options.warm else 0)
        controls = [
            pool.submit(first_finding, targets[n % len(targets)], options.warm, options, seed=n)
            for n in seeds
        ]
        if alarms := [finding for _, finding in (run.result() for run in controls) if finding]:
            sys.exit(f"the sound kernels have findings: {alarms}")

        print("| fault | area | found as | seconds | case |")
        print("| --- " * 5 + "|", flush=True)
        results = pool.map(partial(search_for, options=options), faults)
        for fault, (seconds, found) in zip(faults, results, strict=True):
            cells = ("not found", "", "")
            if found and found.status == "open":
                good += seconds <= options.seconds
                gate = f"{found.gate}:{found.kind}"
                cells = (gate, f"{seconds:.0f}", str(found.found_at_case))
            print(f"| {' | '.join((fault.name, fault.area, *cells))} |", flush=True)
    print(f"\n{good} of {len(faults)} found within {options.seconds:g} s")
    sys.exit(good != len(faults))


if __name__ == "__main__":
    main()
