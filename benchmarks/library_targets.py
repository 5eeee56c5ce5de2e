"""Fuzzes vLLM's and flash-linear-attention's kernels against those libraries' own references.

FUZZKERN_VLLM_SOURCE=vllm-0.36.0 python -m benchmarks.library_targets --seconds 120 [NAME ...]

The targets run side by side, each in a campaign of its own. The table so far is printed now and
then, and when a signal cuts the run short. It exits with 1 unless every target judged cases, left
under 5% of them unjudged, and has a declaration of at most 15 lines.
"""

import argparse
import ast
import contextlib
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.common import processor
from fuzzkern.campaign.campaign import Campaign
from fuzzkern.campaign.progress import Progress
from fuzzkern.harness.sources import bundled, resolve
from fuzzkern.model.verdict import OUTCOMES
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.settings import Settings
from fuzzkern.workers.zygotes import start_zygote

NAMES = [*(name for name in bundled() if name.startswith("vllm_")), "fla_gla_varlen"]
MOST_LINES, MOST_UNJUDGED = 15, 0.05
PRINT_EVERY_SECONDS = 60
LONGEST_TEXT = 300


@dataclass
class Run:
    """One target's campaign, as far as it has come."""

    name: str
    progress: Progress = field(default_factory=Progress)
    campaign: Campaign | None = None
    device: str = ""
    first_judged: float | None = None
    """Seconds from the start, compiling included."""
    error: str = ""

    def fuzz(self, zygote, settings, folder):
        started = time.monotonic()

        def watch(progress):
            if self.first_judged is None and self.counts["judged"]:
                self.first_judged = time.monotonic() - started

        try:
            targets = describe_all(zygote, resolve(self.name))
            self.device = targets[0].environment.get("gpu", "")
            folder.mkdir(parents=True, exist_ok=True)
            self.campaign = Campaign(targets, settings, Workdir(folder))
            self.progress = self.campaign.progress
            self.campaign.run(watch)
        except Exception as error:  # The other targets' results still count.
            self.error = f"{type(error).__name__}: {error}"

    @property
    def counts(self):
        return sum((statistics.counts for statistics in self.progress.targets), Counter())

    @property
    def meets_the_goal(self):
        judged = self.counts["judged"] > (1 - MOST_UNJUDGED) * self.counts["cases"]
        return judged and not self.error and declaration_lines(self.name)[0] <= MOST_LINES

    def row(self):
        counts, (lines, helpers) = self.counts, declaration_lines(self.name)
        shares = (f"{counts[outcome] / max(counts['cases'], 1):.1%}" for outcome in OUTCOMES)
        first = "never" if self.first_judged is None else f"{self.first_judged:.0f} s"
        size = f"{lines} + {helpers}" if helpers else lines
        return self.name, size, counts["cases"], *shares, first, len(self.progress.findings)

    def remarks(self):
        yield from [self.error] * bool(self.error)
        yield from list(self.progress.warnings)
        for statistics in self.progress.targets:
            yield from (f"{topic}: {text}" for topic, text in statistics.notes.items())
            yield from (f"{k}: {mode}" for k, mode in statistics.kernels.items() if ":" in mode)
        for finding in list(self.progress.findings.values()):
            violation = finding.violation
            yield f"{finding.id} {finding.gate}:{violation.kind} {violation.message}"


def declaration_lines(name):
    """The lines of `@fk.target(...)`, and those of the harness's functions that it names. A
    function that only calls the library's reference is among the latter."""
    definitions = ast.parse(bundled()[name].read_text()).body
    functions = {node.name: node for node in definitions if isinstance(node, ast.FunctionDef)}
    (declaration,) = functions[name].decorator_list
    named = {node.id for node in ast.walk(declaration) if isinstance(node, ast.Name)}
    helpers = sum(map(_lines, (functions[helper] for helper in named & functions.keys())))
    return _lines(declaration), helpers


def _lines(node):
    return node.end_lineno - node.lineno + 1


def show(runs, seconds, in_full):
    device = next((run.device for run in runs if run.device), f"{processor()}, interpreted")
    heads = "target", "lines", "cases", *OUTCOMES, "first judged", "findings"
    print(f"\nafter {seconds:.0f} s on {device}\n")
    for cells in (heads, ["---"] * len(heads), *(run.row() for run in runs)):
        print(f"| {' | '.join(map(str, cells))} |")
    for run in runs:
        for remark in run.remarks() if in_full or run.error else ():
            print(f"{run.name}: {' '.join(remark.split())[:LONGEST_TEXT]}")
    sys.stdout.flush()


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=NAMES)
    parser.add_argument("--seconds", type=float, default=120, help="of search, for all at once")
    parser.add_argument("--grace", type=float, default=15, help="further seconds for triage")
    parser.add_argument("--cases", type=int, help="for each target, within those seconds")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--compilers", type=int, help="spare workers for each target, on a GPU")
    parser.add_argument("--out", type=Path, help="keep each target's workdir in this folder")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(NAMES)}")
    return options


def settings_for(options, device):
    spare = len(os.sched_getaffinity(0)) // len(options.names) - 1
    spare = spare if options.compilers is None else options.compilers
    return Settings(
        seed=options.seed,
        seconds=options.seconds,
        cases=options.cases,
        grace=options.grace,
        compilers=0 if device == "cpu" or options.cases else max(spare, 0),
    )


def main():
    options, started = parse_options(), time.monotonic()
    runs = [Run(name) for name in options.names]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        out = options.out or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        zygote = stack.enter_context(start_zygote(options.device))
        settings, threads = settings_for(options, zygote.device), []
        for run in runs:
            arguments = zygote, settings, out / run.name
            threads.append(threading.Thread(target=run.fuzz, args=arguments, daemon=True))
            threads[-1].start()
        printed = time.monotonic()
        try:
            while any(thread.is_alive() for thread in threads):
                time.sleep(0.2)
                if time.monotonic() - printed > PRINT_EVERY_SECONDS:
                    printed = time.monotonic()
                    show(runs, printed - started, in_full=False)
        except KeyboardInterrupt:
            print("\ncut short")
        show(runs, time.monotonic() - started, in_full=True)
        for run in runs:
            if run.campaign:
                run.campaign.interrupt(grace=0)
        for thread in threads:
            thread.join(1)
    sys.exit(not all(run.meets_the_goal for run in runs))


if __name__ == "__main__":
    main()
