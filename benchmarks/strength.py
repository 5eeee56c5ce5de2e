"""The share of the mutants of the GLR kernels and Liger-Kernel's that `fuzzkern strength` kills.

    python -m benchmarks.strength label LABELS.jsonl --device cpu
    python -m benchmarks.strength kill LABELS.jsonl --device cuda > RESULTS.jsonl
    python -m benchmarks.strength sum LABELS.jsonl RESULTS.jsonl

`label` picks mutants and asks strength_sweep.py which change behaviour; it goes on where the file
ends. `kill` fuzzes those, and prints a line for each. With `--shard 2/4` it takes every fourth.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import sys
import tempfile
import time
import zlib
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from benchmarks.strength_sweep import SHAPES
from fuzzkern.harness.sources import resolve
from fuzzkern.model.kernel_source import KernelSource
from fuzzkern.strength.mutants import all_mutants, shuffled
from fuzzkern.strength.report import mutant_json
from fuzzkern.strength.results import Budget, Plan
from fuzzkern.strength.supervisor import Supervisor, first_cases
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.settings import Limits
from fuzzkern.workers.zygotes import start_zygote

TARGETS = [name for name in SHAPES if name != "glr_bwd"]  # glr_packed has the same kernels.
CHANGED = ("changed", "past 2^31")


def key(mutant):
    """Names a mutant without quoting its source."""
    place = f"{mutant.function.name}:{mutant.edit.line}"
    return f"{place} {mutant.fault} {zlib.crc32(mutant.name.encode()):08x}"


def read(*paths):
    lines = (line for path in paths if path.exists() for line in path.read_text().splitlines())
    rows = (json.loads(line) for line in lines if line.startswith("{"))
    return {(row["target"], row["mutant"]): row for row in rows}


def load(zygote, names):
    return describe_all(zygote, [source for name in names for source in resolve(name)])


def label(options, zygote):
    done = read(options.labels)
    for name in options.targets:
        (target,) = load(zygote, [name])
        executor = WorkerExecutor(target, Limits(memory=2**32), None)
        with contextlib.closing(executor), tempfile.TemporaryDirectory() as scratch:
            job = {"seed": 0, "starts": [], "seconds": 0, "cases": 0, "is_timed": False}
            found = executor.job("fuzzkern.strength.baseline:explore", **job)["sources"]
            mutants = all_mutants(KernelSource(**source) for source in found)
            for mutant in itertools.islice(shuffled(mutants, options.seed), options.mutants):
                is_unsafe = mutant.is_hazardous and zygote.device != "cpu"
                if (name, key(mutant)) not in done and not is_unsafe:
                    verdict, case = sweep(executor, mutant, scratch)
                    row = {"target": name, "mutant": key(mutant), "label": verdict, "case": case}
                    with options.labels.open("a") as file:
                        print(json.dumps(row), file=file)
                    print(f"{name} {verdict}: {mutant.fault}, {mutant.name}", flush=True)


def sweep(executor, mutant, scratch):
    try:
        verdict, case = executor.job(
            "benchmarks.strength_sweep:label",
            source=asdict(mutant.function),
            edit=asdict(mutant.edit),
            evidence=sorted(mutant.evidence),
            scratch=scratch,
        )
    except Death as death:
        if death.how != "timeout":
            raise
        return "changed", None  # It never ends.
    if verdict == "same" and can_overflow(mutant, executor.target.domain):
        return "past 2^31", None
    return verdict, case


def can_overflow(mutant, domain):
    """Whether a program's index has lost its int64, and the harness allows 2^31 elements.

    The sweep has no such tensors. All of these count as changing behaviour.
    """
    corner = {name: dim.high for name, dim in domain.dims.items()}
    largest = max(math.prod(domain.shape(name, corner)) for name in domain.arrays)
    is_an_index = mutant.fault == "index narrowed" and "program_id" in mutant.before
    return is_an_index and largest > 2**31 and domain.admits(corner)


def kill(options, zygote):
    labels = read(options.labels)
    wanted = [k for k, row in labels.items() if row["label"] in options.kinds]
    first, step = map(int, options.shard.split("/"))
    wanted = {k for k in wanted[first - 1 :: step] if k[0] in options.targets} - {
        *read(*options.skip)
    }
    targets = load(zygote, [name for name in options.targets if name in dict(wanted)])
    plan = Plan(
        seed=options.seed,
        workers=options.workers,
        mutants=len(wanted),
        wants=lambda target, mutant: (target, key(mutant)) in wanted,
        baseline=Budget(options.baseline_seconds),
        each=Budget(options.seconds, compiles=options.compiles),
        limits=Limits(large=int(options.large_gb * 2**30)),
    )
    began, rows = time.monotonic(), {}

    def watch(strength, mutant, trial):
        row = {"target": strength.target, "mutant": key(mutant), **mutant_json(mutant, trial)}
        kept = ("target", "mutant", "outcome", "gate", "cases", "compiles", "seconds")
        kept += ("before", "after", "detail") * (trial.outcome != "killed")
        rows[row["target"], row["mutant"]] = row = {name: row[name] for name in kept}
        print(json.dumps(row | {"at": round(time.monotonic() - began)}), flush=True)

    def tick():
        if time.monotonic() - began > options.limit:
            supervisor.stop()

    starts = {target.name: first_cases(target, None, print) for target in targets}
    supervisor = Supervisor(targets, [zygote], plan, starts, watch)
    for each in supervisor.run(tick):
        baseline = f"{each.baseline_cases} cases, which broke {sorted(each.failing)}"
        print(f"{each.target}: baseline of {baseline}; {each.chosen} mutants {each.problem}")
        print(*each.errors, sep="\n", end="")
    print(f"{targets[0].environment.get('gpu', 'CPU')}, {time.monotonic() - began:.0f} s")
    summarise(labels, rows)


def summarise(labels, rows):
    print("labels:", dict(Counter(row["label"] for row in labels.values())))
    tried = {k: row for k, row in rows.items() if labels[k]["label"] in CHANGED}
    counted = {k: row for k, row in tried.items() if row["outcome"] != "uncompilable"}
    for k, row in counted.items():
        if row["outcome"] != "killed":
            change = f"{row['before']} -> {row['after']}"
            print(f"  survived ({row['outcome']}): {' '.join(k)}: {change}; {row['detail'] or ''}")
    groups = {"GLR": "glr", "Liger-Kernel": "liger", "in all": ""}
    for (name, prefix), kinds in itertools.product(groups.items(), (CHANGED, CHANGED[:1])):
        keys = [k for k in counted if k[0].startswith(prefix) and labels[k]["label"] in kinds]
        killed = sum(counted[k]["outcome"] == "killed" for k in keys)
        share = f"{killed} of {len(keys)} ({killed / max(len(keys), 1):.1%})"
        print(f"{name}{'' if kinds == CHANGED else ', below 2^31 elements'}: killed {share}")
    untried = sum(row["label"] in CHANGED for row in labels.values()) - len(tried)
    print(f"{len(tried) - len(counted)} do not compile; {untried} were not tried")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("label", "kill", "sum"))
    parser.add_argument("labels", type=Path)
    parser.add_argument("results", type=Path, nargs="*")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mutants", type=int, default=40, help="to label, for each target")
    parser.add_argument("--kinds", nargs="+", default=CHANGED, help="the labels to fuzz")
    parser.add_argument("--shard", default="1/1")
    parser.add_argument("--skip", type=Path, nargs="+", default=[], help="earlier results")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--baseline-seconds", type=float, default=30)
    parser.add_argument("--seconds", type=float, default=5, help="for each mutant")
    parser.add_argument("--compiles", type=int, default=8)
    parser.add_argument("--large-gb", type=float, default=0)
    parser.add_argument("--limit", type=float, default=math.inf, help="seconds in all")
    options = parser.parse_args()
    if options.step == "sum":
        return summarise(read(options.labels), read(*options.results))
    os.environ["FUZZKERN_CPU_DISGUISE"] = "1"  # So that launchers take their paths for a GPU.
    with start_zygote(options.device) as zygote:
        {"label": label, "kill": kill}[options.step](options, zygote)


if __name__ == "__main__":
    sys.exit(main())
