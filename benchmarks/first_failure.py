"""Seconds from the first case to the first failing one, warm, in this tree and in an older one.

python -m benchmarks.first_failure OLD_TREE [NAME ...] [--pairs FOLDER] [--device cuda] [--jobs 4]

OLD_TREE holds `fuzzkern`, `harnesses` and `seeds`. The faults are the planted ones, those planted
in the GLR kernels, and each NAME_bug of FOLDER's NAME.py. A NAME may also be `planted`, `glr` or
`pairs`. Each tree searches with one worker and no triage. On a GPU a Triton kernel is searched
twice with the same seed, and the first search compiles what the second needs. A pair's case counts
only if its sound twin NAME does not fail the same way. Rows are printed as they come.
With `--results`, faults that the file already has are passed over, so that several runs add up.
"""

import argparse
import contextlib
import json
import os
import queue
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from benchmarks import glr_faults
from benchmarks.common import ROOT, add_row, processor, rows_of
from tests.quality.catalogue import FAULTS

GOAL = 1 / 5
COMPILERS = 2
"""For a timed search on a GPU. One that goes by the clock may draw cases that the first did not."""


class Subject(NamedTuple):
    name: str
    group: str
    harness: str
    twin: str | None = None
    planted: glr_faults.Fault | None = None
    uses_triton: bool = True


class Tree:
    """A copy of a tree, in which faults can be planted, and a process that searches with it."""

    def __init__(self, source, folder, device):
        self.is_used = False
        self._source, self._root = source, Path(tempfile.mkdtemp(dir=folder))
        for part in ("fuzzkern", "harnesses", "seeds"):
            shutil.copytree(source / part, self._root / part)
        command = [sys.executable, "-P", ROOT / "benchmarks" / "first_failure_driver.py", device]
        search_path = os.pathsep.join([str(self._root), os.environ.get("PYTHONPATH", "")])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | {"PYTHONPATH": search_path}
        self._process = subprocess.Popen(command, cwd=self._root, env=environment, **pipes)

    def search(self, subject, seed, seconds, compilers=0):
        self.is_used, kernels = True, Path("fuzzkern", "glr")
        shutil.rmtree(self._root / kernels)
        uncompiled = shutil.ignore_patterns("__pycache__")
        shutil.copytree(self._source / kernels, self._root / kernels, ignore=uncompiled)
        if subject.planted:
            subject.planted.plant(self._root)
        harness = subject.harness
        if subject.planted and not (self._root / "harnesses" / f"{harness}.py").exists():
            harness = "glr_bwd"  # A tree with no native path has no other target for the portable.
        request = {"harness": harness, "twin": subject.twin, "compilers": compilers}
        print(json.dumps(request | {"seed": seed, "seconds": seconds}), file=self._process.stdin)
        self._process.stdin.flush()
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.terminate()
        self._process.wait()


def subjects(options):
    runnable = (fault for fault in FAULTS if options.device == "cpu" or not fault.cpu_only)
    found = [Subject(f.name, "planted", str(f.path), uses_triton=f.uses_triton) for f in runnable]
    for path in sorted(options.pairs.resolve().glob("[!_]*.py")) if options.pairs else ():
        sound = f"{path}:{path.stem}"
        found.append(Subject(f"{path.stem}_bug", "pairs", f"{sound}_bug", sound))
    found += (Subject(f.name, "glr", f.target, planted=f) for f in glr_faults.FAULTS)
    names = set(options.names)
    if unknown := names - {word for each in found for word in each[:2]}:
        sys.exit(f"no such fault: {', '.join(sorted(unknown))}")
    return [each for each in found if not names or names & {*each[:2]}][:: options.every]


def measure(subject, seed, idle, options):
    """Returns the subject, the seed, and the old and the new tree's answers."""
    trees, answers = idle.get(), []
    try:
        for tree in trees:
            # A tree's first search also compiles its own kernels, and fills the system's caches.
            if options.device != "cpu" and (subject.uses_triton or not tree.is_used):
                warming = tree.search(subject, seed, options.warm_seconds)
                if "seconds" not in warming:
                    answers.append(warming or {"unwarmed": True})
                    continue
            compilers = 0 if options.device == "cpu" else COMPILERS
            answers.append(tree.search(subject, seed, options.seconds, compilers))
    finally:
        idle.put(trees)
    return subject, seed, *answers


def measure_all(runs, options):
    """Yields what `measure` returns for each subject and seed, until the deadline."""
    idle, pool = queue.Queue(), ThreadPoolExecutor(options.jobs)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for _ in range(options.jobs):
            trees = (Tree(root, folder, options.device) for root in (options.old_tree, ROOT))
            idle.put([stack.enter_context(contextlib.closing(tree)) for tree in trees])
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        futures = [pool.submit(measure, *run, idle, options) for run in runs]
        with contextlib.suppress(TimeoutError):
            yield from (future.result() for future in as_completed(futures, options.deadline))


def shown(row):
    line = row[0].name, str(row[1]), *cells(row[2]), *cells(row[3])
    print(f"| {' | '.join(line)} |", flush=True)
    return row


def cells(answer):
    if "seconds" in answer:
        return f"{answer['seconds']:.3f}", f"{answer['case']} ({answer['symptom']})"
    if "error" in answer:
        print(answer["error"], file=sys.stderr)
    reasons = {"unloadable": "does not load", "unwarmed": "not found while warming"}
    return reasons.get(next(iter(answer), None), "error" if answer else "not found"), ""


def summarise(rows):
    """Prints the ratios over the faults that both trees find. Returns whether the goal is met."""
    both = [row for row in rows if all("seconds" in answer for answer in row[2:])]
    print("\n| faults | both find | seconds from | old | new | ratio |\n" + "| --- " * 6 + "|")
    ratios = {}
    for group in (*dict.fromkeys(row[0].group for row in both), *["all"] * bool(both)):
        members = [row[2:] for row in both if group in ("all", row[0].group)]
        for key, start in (("seconds", "the first case"), ("from_start", "loading the harness")):
            old, new = (statistics.geometric_mean(m[at][key] for m in members) for at in (0, 1))
            ratios[group, key] = new / old
            print(
                f"| {group} | {len(members)} | {start} | {old:.3f} | {new:.3f} | {new / old:.2f} |"
            )
    missed = [row for row in rows if "seconds" not in row[3]]
    lost = [row[0].name for row in missed if "seconds" in row[2]]
    neither = [row[0].name for row in missed if "seconds" not in row[2]]
    print(f"\nlost: {', '.join(lost) or 'none'}; found by neither: {', '.join(neither) or 'none'}")
    return not lost and ratios.get(("all", "seconds"), 1) <= GOAL


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old_tree", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--pairs", type=Path, help="a folder of pairs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=15, help="for a timed search")
    parser.add_argument("--warm-seconds", type=float, default=60, help="for one that compiles")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth fault")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--deadline", type=float, help="seconds after which it sums up and ends")
    parser.add_argument("--results", type=Path, help="a JSONL file to which each row is added")
    options = parser.parse_intermixed_args()
    if not (options.old_tree / "fuzzkern").is_dir():
        parser.error(f"{options.old_tree} holds no fuzzkern")
    runs = [(each, seed + 1) for seed in range(options.seeds) for each in subjects(options)]
    print(f"{processor()}, --device {options.device}, --jobs {options.jobs}\n")
    print("| fault | seed | old, seconds | case | new, seconds | case |\n" + "| --- " * 6 + "|")
    stored, rows, left = rows_of(options.results) if options.results else {}, [], []
    for subject, seed in runs:
        if row := stored.get(f"{subject.name} {seed}"):
            rows.append(shown((subject, seed, row["old"], row["new"])))
        else:
            left.append((subject, seed))
    for subject, seed, old, new in measure_all(left, options) if left else ():
        rows.append(shown((subject, seed, old, new)))
        if options.results:
            add_row(options.results, {"id": f"{subject.name} {seed}", "old": old, "new": new})
    is_met = summarise(rows)
    if len(rows) < len(runs):
        print(f"the deadline came after {len(rows)} of {len(runs)}")
    sys.exit(not is_met or len(rows) < len(runs))


if __name__ == "__main__":
    main()
