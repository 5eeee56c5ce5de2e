"""What the benchmarks share."""

import contextlib
import json
import os
import platform
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import Queue
from pathlib import Path

from fuzzkern.campaign.campaign import Campaign
from fuzzkern.harness.sources import resolve
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.zygotes import start_zygote

ROOT = Path(__file__).resolve().parent.parent
_zygotes = {}
_for_good = contextlib.ExitStack()


def rows_of(path):
    """The rows of a JSONL file by id. One that a kill has cut short is left out."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {row["id"]: row for row in map(json.loads, (x for x in lines if x.endswith("}")))}


def add_row(path, row):
    with path.open("a") as file:
        file.write(f"\n{json.dumps(row)}\n")


def zygote_for(device):
    """One for each device serves a whole process."""
    if device not in _zygotes:
        _zygotes[device] = _for_good.enter_context(start_zygote(device))
    return _zygotes[device]


def fuzz(harness, settings, device="cpu", watch=None):
    """What `fuzzkern run` does in an empty workdir. `watch` gets the campaign and its progress."""
    return fuzz_loaded(describe_all(zygote_for(device), resolve(str(harness))), settings, watch)


def fuzz_loaded(targets, settings, watch=None):
    with tempfile.TemporaryDirectory() as folder:
        campaign = Campaign(targets, settings, Workdir(Path(folder)))
        return campaign.run(lambda progress: watch and watch(campaign, progress))


@contextlib.contextmanager
def jobs(count, cores_each):
    """A process pool in which each process, with all that it starts, has its own cores."""
    cores, shares = sorted(os.sched_getaffinity(0)), Queue()
    for job in range(count):
        shares.put({cores[(job * cores_each + i) % len(cores)] for i in range(cores_each)})
    with ProcessPoolExecutor(count, initializer=_pin, initargs=(shares,)) as pool:
        yield pool


def _pin(shares):
    os.sched_setaffinity(0, shares.get())


def processor():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
