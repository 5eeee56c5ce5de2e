"""Plants faults in copies of the GDN-2 kernels, one a copy, and times `fuzzkern run` on each.

python -m benchmarks.planted_glr [NAME ...] [--device cuda] [--jobs 4] [--warm 0]

It gives four times: from the command's start to its first confirmed finding; and from the first
failing case until that finding is shown, until its smallest case is, and until it is minimised,
which includes its worst case and its cause. The sound kernels are fuzzed first: that must find
nothing, and it warms the compile cache, as earlier runs would have.
"""

import argparse
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from benchmarks.common import ROOT, jobs, processor
from benchmarks.glr_faults import FAULTS
from fuzzkern.store.workdir import Workdir

SHOWN_WITHIN, SMALL_WITHIN = 10, 30
AFTER_A_FAILURE = ("found", "shrunk", "minimised")
EVENT = re.compile(r"\[[\d:]+\] (failed|found|shrunk|minimised) (\w+)")
ANNOUNCING = """
from fuzzkern.campaign.suspect_queue import SuspectQueue
from fuzzkern.cli.main import main

put = SuspectQueue.put


def put_first(queue, suspect):
    SuspectQueue.put = put
    print("[0] failed first", flush=True)
    put(queue, suspect)


SuspectQueue.put = put_first
main()
"""
"""The command, made to say when its search first sees a case fail."""


def first_finding(target, seconds, options, fault=None, seed=None):
    """The seconds from the start to each kind of event, and the first finding or None."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for part in ("fuzzkern", "harnesses", "seeds"):
            shutil.copytree(ROOT / part, root / part)
        if fault:
            fault.plant(root)
        command = [sys.executable, "-u", "-c", ANNOUNCING, "run", "--target", target]
        command += ["--device", options.device, "--workdir", "crashes"]
        command += [] if fault else ["--seconds", str(seconds)]
        command += ["--seed", str(options.seed if seed is None else seed)]
        started, times, lines, name = time.monotonic(), {}, [], None
        path = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
        environment = os.environ | {"PYTHONPATH": path}
        with subprocess.Popen(
            command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True
        ) as run:
            (timer := threading.Timer(seconds if fault else seconds + 120, run.terminate)).start()
            for line in run.stdout:
                lines.append(line)
                if not (event := EVENT.match(line)) or event[1] in times:
                    continue
                times[event[1]] = time.monotonic() - started
                name = event[2] if event[1] == "found" else name
                timer.cancel()
                left = 0 if event[1] == "minimised" else options.patience
                (timer := threading.Timer(left, run.terminate)).start()
            timer.cancel()
        if options.keep:
            kept = options.keep / (fault.name if fault else f"{target}.{seed}")
            shutil.copytree(root / "crashes", kept, dirs_exist_ok=True)
            (kept / "output.txt").write_text("".join(lines))
        if name is None:
            if run.returncode:
                print(f"{target} exited with {run.returncode}:\n{''.join(lines)}", file=sys.stderr)
            return times, None
        return times, Workdir(root / "crashes").database().finding(name)


def search_for(fault, options):
    return first_finding(fault.target, options.seconds, options, fault)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--warm", type=float, default=60, help="seconds on the sound kernels")
    parser.add_argument("--patience", type=float, default=60, help="seconds for each later step")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--cores", type=int, default=3, help="for each job")
    parser.add_argument("--keep", type=Path, help="a folder for each run's workdir and output")
    options = parser.parse_args()
    if unknown := set(options.names) - {fault.name for fault in FAULTS}:
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    faults = [fault for fault in FAULTS if fault.name in options.names or not options.names]
    targets, good = sorted({fault.target for fault in faults}), 0
    prompt = quick = 0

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

        print("| fault | area | found as | seconds | case | shown after | shrunk | minimised |")
        print("| --- " * 8 + "|", flush=True)
        results = pool.map(partial(search_for, options=options), faults)
        for fault, (times, found) in zip(faults, results, strict=True):
            cells = ("not found" if "failed" not in times else "not confirmed", *[""] * 5)
            if found and found.status == "open":
                good += times["found"] <= options.seconds
                after = [times.get(event, math.inf) - times["failed"] for event in AFTER_A_FAILURE]
                shown, small = after[0], after[2]
                after[1] = min(after[1:])
                prompt, quick = prompt + (shown <= SHOWN_WITHIN), quick + (small <= SMALL_WITHIN)
                gate = f"{found.severity} {found.gate}:{found.kind}"
                cells = (gate, f"{times['found']:.0f}", str(found.found_at_case))
                cells += tuple(f"{s:.1f}" if s < math.inf else "not in time" for s in after)
            print(f"| {' | '.join((fault.name, fault.area, *cells))} |", flush=True)
    print(f"\n{good} of {len(faults)} found within {options.seconds:g} s")
    print(f"after the first failing case, {prompt} shown within {SHOWN_WITHIN} s", end="")
    print(f" and {quick} minimised within {SMALL_WITHIN} s")
    sys.exit(good != len(faults))


if __name__ == "__main__":
    main()
