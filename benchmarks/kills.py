"""SIGKILLs at random moments, of the supervisor and of what it has started. Is anything lost?

python -m benchmarks.kills [--kills 50] [--seed N]
"""

import argparse
import contextlib
import random
import re
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.common import ROOT
from fuzzkern.store.workdir import Workdir

HARNESS = """
import fuzzkern as fk

@fk.target(reference=lambda x: x.sum(-1), inputs={{"x": fk.tensor("M N")}},
           dims={{"M": (1, 64), "N": (1, 4096)}}, name={name!r})
def row_sum(x):
    y = x.float().sum(-1).to(x.dtype)
    if x.shape[1] > {limit} and {is_broken}:
        return -y
    if x.shape[0] == {limit} % 7 + 2 and {is_broken}:
        raise KeyError
    return y
"""
REPORTED = re.compile(r"\] (?:found|minimised|still fails:) (\w{8}) ")


def start(folder, round_number, reported):
    """Each run has a target with fresh bugs, so that kills land among writes, and a sound one."""
    command = [sys.executable, "-m", "fuzzkern", "run", "--device", "cpu", "--workers", "2"]
    for name in (f"broken{round_number}", f"broken{round_number - 1}", "sound"):
        limit = 9 + int(name.removeprefix("broken")) % 40 if name != "sound" else 0
        text = HARNESS.format(name=name, limit=limit, is_broken=name != "sound")
        (harness := folder / f"{name}.py").write_text(text)
        command += ["--target", str(harness)]
    command += ["--workdir", str(folder / "w"), "--seconds", "600"]
    run = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT)
    run.stdout.readline()
    reader = threading.Thread(target=lambda: reported.update(REPORTED.findall(run.stdout.read())))
    reader.start()
    return run, reader


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def problems(folder, reported, family):
    deadline = time.monotonic() + 30  # A zygote notices only once it has imported torch.
    while (left := [p.pid for p in family if is_alive(p)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    yield from (f"process {pid} is left behind" for pid in left)
    with contextlib.closing(sqlite3.connect(folder / "w" / "fuzzkern.db")) as connection:
        if (said := connection.execute("PRAGMA integrity_check").fetchone()[0]) != "ok":
            yield f"integrity_check: {said}"
    with contextlib.closing(Workdir(folder / "w").database()) as database:
        yield from (f"finding {name} is lost" for name in reported - database.ids())
        for finding in database.findings():
            if finding.target == "sound" or finding.kind == "signal":
                yield f"a kill became finding {finding.id}"
        for target in database.statistics():
            yield from Workdir(folder / "w").corpus(target)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, killed, reported, found = random.Random(options.seed), Counter(), set(), []
    with tempfile.TemporaryDirectory() as name:
        while killed.total() < options.kills:
            run, reader = start(Path(name), killed["supervisor"] + 1, reported)
            while True:
                time.sleep(rng.uniform(0, 4))
                if run.poll() is not None:
                    sys.exit(f"the run ended by itself, with {run.returncode}")
                family = psutil.Process(run.pid).children(recursive=True)
                if rng.random() < 0.5 or killed.total() + 1 == options.kills or not family:
                    break
                with contextlib.suppress(psutil.NoSuchProcess):
                    rng.choice(family).kill()
                    killed["worker or zygote"] += 1
            run.send_signal(signal.SIGSTOP)  # So that the list of its processes is complete.
            family = psutil.Process(run.pid).children(recursive=True)
            run.kill()
            run.wait()
            reader.join()
            killed["supervisor"] += 1
            found += problems(Path(name), reported, family)
    print(
        f"{dict(killed)}; {len(reported)} findings reported; {len(found)} problems",
        *found,
        sep="\n",
    )
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
