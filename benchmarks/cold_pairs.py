"""From an empty Triton cache, how soon does one `fuzzkern run` find each faulty kernel in a folder?

python -m benchmarks.cold_pairs FOLDER [NAME ...] [--sound] [--seconds 120] [--device cuda]

Each NAME.py in FOLDER has a faulty target NAME_bug, and a sound one NAME, which `--sound` fuzzes as
well. The run has its default options. Seconds count from the command's start. A fault is found once
its target has a finding above minor, other than a lost NaN, which a sound kernel may have too.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import ROOT, processor
from benchmarks.severity_pairs import FAULTY, serious
from fuzzkern.errors import UsageError
from fuzzkern.store.workdir import Workdir

POLL_SECONDS = 1.0


def look(workdir):
    """The findings and each target's statistics so far."""
    with contextlib.suppress(UsageError), contextlib.closing(workdir.database()) as database:
        return database.findings(), database.statistics()
    return [], {}  # The run has yet to make its database.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--sound", action="store_true")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_intermixed_args()
    folder = options.folder.resolve()
    names = options.names or sorted(path.stem for path in folder.glob("[!_]*.py"))
    endings = (FAULTY, "") if options.sound else (FAULTY,)
    targets = [f"--target={folder / name}.py:{name}{end}" for end in endings for name in names]
    left, judged_after, seconds = {name + FAULTY for name in names}, {}, 0.0
    print(f"{processor()}, {len(os.sched_getaffinity(0))} cores, --device {options.device}\n")
    print("| target | first judged after | found after | as | at case |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        workdir, cache = Workdir(Path(scratch, "workdir")), Path(scratch, "cache")
        command = [sys.executable, "-m", "fuzzkern", "run", *targets, "--device", options.device]
        variables = {"FUZZKERN_WORKDIR": str(workdir.path), "TRITON_CACHE_DIR": str(cache)}
        started = time.monotonic()
        with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, stdout=output) as run:
            try:
                while left and seconds < options.seconds and run.poll() is None:
                    time.sleep(POLL_SECONDS)
                    (findings, statistics), seconds = look(workdir), time.monotonic() - started
                    for name in (name for name, s in statistics.items() if s.counts["judged"]):
                        judged_after.setdefault(name, seconds)
                    for found in serious(findings):
                        if found.target in left:
                            left.remove(found.target)
                            times = judged_after.get(found.target, seconds), seconds
                            cells = found.target, *(f"{each:.0f}" for each in times)
                            cells += f"{found.gate}:{found.kind}", str(found.found_at_case)
                            print(f"| {' | '.join(cells)} |", flush=True)
            finally:
                run.terminate()
        counts = {name: each.counts["judged"] for name, each in look(workdir)[1].items()}
        builds = len([*cache.glob("*/*.cubin")])
        if left:
            output.seek(0)
            print(f"\nnot found: {', '.join(sorted(left))}\n\n{output.read()}")
    print(f"\njudged: {', '.join(f'{name} {count}' for name, count in counts.items())}")
    print(f"{len(names) - len(left)} of {len(names)} found in {seconds:.0f} s", end="")
    print(f", with {sum(counts.values())} cases judged and {builds} kernels compiled")
    sys.exit(bool(left))


if __name__ == "__main__":
    main()
