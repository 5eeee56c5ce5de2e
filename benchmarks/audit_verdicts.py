"""Audits the pairs of a manifest from `audit_corpus`: how many get a verdict, and how soon.

    python -m benchmarks.audit_verdicts MANIFEST RESULTS.jsonl [--workers N] [--minutes M]

Each result is added to RESULTS, and pairs that it already has are passed over, so that several
runs add up. With `--minutes 0` it only prints the figures.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path

import fuzzkern as fk
from benchmarks.common import add_row, rows_of
from fuzzkern.audit import text
from fuzzkern.audit.manifest import read_manifest
from fuzzkern.audit.result import Result, summary


def audit(pairs, results, given):
    """Starts no pair once the time is up."""
    end, running = time.monotonic() + 60 * given.minutes, set()
    options = {name: getattr(given, name) for name in ("device", "workers", "memory_gb", "seconds")}
    with fk.Auditor(**options) as auditor:
        while running or (pairs and time.monotonic() < end):
            while pairs and len(running) < given.workers and time.monotonic() < end:
                pair = pairs.pop(0)
                sides = pair.reference, pair.candidate, pair.settings
                running.add(auditor.submit(*sides, id=pair.label))
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for result in (future.result() for future in done):
                add_row(results, result.to_json())
                print(f"{result.seconds:6.1f} s  {text.row(result)}"[:300], flush=True)


def report(listed, results):
    results = [Result.from_json(row) for name, row in results.items() if name in listed]
    print(f"\n{len(results)} of {len(listed)} pairs have been audited")
    done = {result.id for result in results}
    if started := [*itertools.dropwhile(lambda name: name not in done, reversed(listed))]:
        cut = [name for name in started if name not in done]  # They would be among the slowest.
        print(f"of the first {len(started)}, {len(cut)} are unfinished or were passed over")
    print(text.totals(summary(results)), end="\n\n")
    for key in ("group", "language"):
        for value in sorted({listed[result.id][key] for result in results}):
            part = [result for result in results if listed[result.id][key] == value]
            judged = sum(result.is_judged for result in part)
            median = statistics.median(result.seconds for result in part)
            print(f"{value:14} {judged} of {len(part)} get a verdict, median {median:.1f} s")
    if labelled := [result for result in results if "expected" in listed[result.id]]:
        wrong = [result for result in labelled if result.verdict != listed[result.id]["expected"]]
        print(f"right verdict: {len(labelled) - len(wrong)} of {len(labelled)}")
        for result in wrong:
            print(f"  {text.row(result)}"[:300])
    reasons = Counter(r.reason.partition("\n")[0][:100] for r in results if not r.is_judged)
    for reason, count in reasons.most_common():
        print(f"no verdict, {count}: {reason}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--workers", type=int, default=max(len(os.sched_getaffinity(0)) // 4, 1))
    parser.add_argument("--minutes", type=float, default=1e6)
    parser.add_argument("--language", help="audit only the kernels in this one")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--memory-gb", type=float)
    parser.add_argument("--seconds", type=float)
    given = parser.parse_args()
    listed, done = rows_of(given.manifest), rows_of(given.results)
    wanted = {name for name, row in listed.items() if given.language in (None, row["language"])}
    pairs = [pair for pair in read_manifest(given.manifest) if pair.label in wanted - done.keys()]
    if pairs and given.minutes:
        with tempfile.TemporaryDirectory() as cache:  # Each run starts with nothing compiled.
            os.environ["TRITON_CACHE_DIR"] = cache
            audit(pairs, given.results, given)
    report(listed, rows_of(given.results))


if __name__ == "__main__":
    main()
