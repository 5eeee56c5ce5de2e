"""How long `findings`, `status` and `show` take with many findings, while a run is writing.

python -m benchmarks.browsing [--findings 10000]
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.common import processor
from fuzzkern.store.workdir import Workdir

REPEATS = 7


def timed(command):
    started = time.monotonic()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--findings", type=int, default=10_000)
    count = parser.parse_args().findings
    with tempfile.TemporaryDirectory() as folder:
        fuzzkern = [sys.executable, "-m", "fuzzkern", "--workdir", folder]
        run = [*fuzzkern, "run", "--target", "demo_softmax", "--device", "cpu", "--workers", "1"]
        subprocess.run([*run, "--max-findings", "1"], stdout=subprocess.DEVNULL)
        with contextlib.closing(Workdir(Path(folder)).database(create=True)) as database:
            (real,) = database.findings()
            with database.transaction():
                for n in range(count - 1):
                    database.save(replace(real, id=f"{n:08x}", target=f"target_{n % 200}"))
        with subprocess.Popen(run, stdout=subprocess.PIPE, text=True) as writing:
            next(line for line in writing.stdout if "still fails" in line)
            print(f"{count} findings; {processor()}; median and worst of {REPEATS}, in seconds")
            for arguments in (["--version"], ["findings"], ["status"], ["show", real.id]):
                for option in ([], ["--json"])[: 1 if arguments == ["--version"] else 2]:
                    times = [timed([*fuzzkern, *arguments, *option]) for _ in range(REPEATS)]
                    name = " ".join([arguments[0], *option])
                    print(f"{name:16} {statistics.median(times):.2f} {max(times):.2f}")
            writing.terminate()


if __name__ == "__main__":
    main()
