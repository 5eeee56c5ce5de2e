"""The share of the mutants of the GLR kernels and Liger-Kernel's that `fuzzkern strength` kills.

    python -m benchmarks.strength label LABELS.jsonl --device cpu
    python -m benchmarks.strength kill LABELS.jsonl --device cuda --workers 16 > RESULTS.jsonl
    python -m benchmarks.strength sum LABELS.jsonl RESULTS.jsonl

`label` picks mutants and asks strength_sweep.py which change behaviour; it goes on where the file
ends. `kill` fuzzes those, and prints a line for each. With `--shard 2/4` it takes every fourth, and
`sum` adds the shards up. Where time on a GPU is short, `explore LABELS.jsonl --baselines FOLDER`
runs the baselines elsewhere, and `kill --baselines FOLDER` starts from the cases that they kept.
"""

import argparse
import contextlib
import gzip
import itertools
import json
import math
import os
import random
import sys
import tempfile
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from fuzzkern.fuzzer.seeds import seed_cases
from fuzzkern.harness.sources import resolve
from fuzzkern.model.case import Case
from fuzzkern.model.kernel_source import KernelSource
from fuzzkern.strength.known import Known
from fuzzkern.strength.mutants import all_mutants, shuffled
from fuzzkern.strength.report import mutant_json
from fuzzkern.strength.results import Budget, Plan
from fuzzkern.strength.sharpest import broadest, sharpened
from fuzzkern.strength.supervisor import Supervisor, first_cases
from fuzzkern.workers.catalogue import describe
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.settings import Limits
from fuzzkern.workers.zygotes import start_zygote

BEGAN = time.monotonic()
LIGER = "cross_entropy group_norm kl_div rms_norm layer_norm softmax rope geglu swiglu"
TARGETS = ["glr_packed", "glr_rg_lru", *(f"liger_{name}" for name in LIGER.split())]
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
    with ThreadPoolExecutor(len(names)) as pool:
        return [*pool.map(lambda name: describe(zygote, *resolve(name), check=False)[0], names)]


def run(supervisor, limit):
    return supervisor.run(lambda: time.monotonic() - BEGAN > limit and supervisor.stop())


def label(options, zygote):
    done = read(options.labels)
    for name in options.targets:
        (target,) = load(zygote, [name])
        executor = WorkerExecutor(target, Limits(memory=2**32), None)
        with contextlib.closing(executor), tempfile.TemporaryDirectory() as scratch:
            job = {"seed": 0, "starts": [], "left": {"cases": 0}}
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


def explore(options, zygote):
    """Runs the baselines alone, and saves the cases that they keep."""
    for name in options.targets:
        (target,) = load(zygote, [name])
        plan = Plan(
            options.seed,
            mutants=0,
            baseline=Budget(options.baseline_seconds, compiles=6 * options.compiles),
        )
        starts = {name: first_cases(target, None, print)}
        (found,) = run(Supervisor([target], [zygote], plan, starts), options.limit)
        saved = {"failing": sorted(found.failing), "known": [*map(asdict, found.known)]}
        path = options.baselines / f"{name}.{zygote.device.partition(':')[0]}{options.seed}.json.gz"
        with gzip.open(path, "wt") as file:
            json.dump(saved, file)
        print(f"{name}: kept {len(found.known)} of {found.baseline_cases} cases", flush=True)


def kill(options, zygote):
    labels = read(options.labels)
    wanted = sorted(k for k, row in labels.items() if row["label"] in options.kinds)
    random.Random(options.seed).shuffle(wanted)
    first, step = map(int, options.shard.split("/"))
    wanted = {k for k in wanted[: options.sample][first - 1 :: step] if k[0] in options.targets}
    targets = load(zygote, [name for name in options.targets if name in dict(wanted)])
    print(f"{len(wanted)} mutants; loaded after {time.monotonic() - BEGAN:.0f} s", flush=True)
    plan = Plan(
        seed=options.seed,
        workers=options.workers,
        mutants=len(wanted),
        wants=lambda target, mutant: (target, key(mutant)) in wanted,
        baseline=Budget(options.baseline_seconds, compiles=6 * options.compiles),
        each=Budget(options.seconds, compiles=options.compiles),
        limits=Limits(large=int(options.large_gb * 2**30)),
    )
    rows = {}

    def watch(strength, mutant, trial):
        row = {"target": strength.target, "mutant": key(mutant), **mutant_json(mutant, trial)}
        kept = ("target", "mutant", "outcome", "gate", "cases", "compiles", "seconds")
        kept += ("before", "after", "detail") * (trial.outcome != "killed")
        rows[row["target"], row["mutant"]] = row = {name: row[name] for name in kept}
        print(json.dumps(row | {"at": round(time.monotonic() - BEGAN)}), flush=True)

    if options.baselines:
        supervisor = resumed(options.baselines, targets, zygote, plan, watch)
    else:
        starts = {target.name: first_cases(target, None, print) for target in targets}
        supervisor = Supervisor(targets, [zygote], plan, starts, watch)
    results = run(supervisor, options.limit)
    for each in results:
        done = f"{len(each.trials)} of {each.chosen} mutants"
        print(f"{each.target}: {done}; unchanged, it broke {sorted(each.failing)} {each.problem}")
        print(*each.errors, sep="\n", end="")
    print(f"{targets[0].environment.get('gpu', 'CPU')}, {time.monotonic() - BEGAN:.0f} s")
    summarise(labels, rows)
    print(f"{sum(each.started - len(each.trials) for each in results)} were cut off by --limit")


def resumed(folder, targets, zygote, plan, watch):
    """A supervisor that starts from saved baselines. Three cases give each target's kernels."""
    saved, starts = {}, {}
    for target in targets:
        files = sorted(folder.glob(f"{target.name}.*.json.gz"))
        found = [json.loads(gzip.decompress(file.read_bytes())) for file in files]
        known = [Known(**case) for each in found for case in each["known"]]
        saved[target.name] = known, [gate for each in found for gate in each["failing"]]
        case = sharpened(Case.loads(broadest(known).case), target.domain)
        # Liger's seeds are too large for an interpreted baseline. The GLR ones were part of it.
        seeds = seed_cases(target.source, target.domain) if "liger" in target.name else []
        starts[target.name] = [each.dumps() for each in (case, *seeds, case, case)][
            :3
        ] * plan.workers
    supervisor = Supervisor(
        targets, [zygote], replace(plan, baseline=Budget(cases=3)), starts, watch
    )
    for each in supervisor.results:
        known, failing = saved[each.target]
        each.known += known
        each.failing.update(failing)
        each.baseline_passed = sum(case.passed for case in known)
    return supervisor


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
    parser.add_argument("step", choices=("label", "explore", "kill", "sum"))
    parser.add_argument("labels", type=Path)
    parser.add_argument("results", type=Path, nargs="*")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mutants", type=int, default=40, help="to label, for each target")
    parser.add_argument("--kinds", nargs="+", default=CHANGED, help="the labels to fuzz")
    parser.add_argument("--shard", default="1/1")
    parser.add_argument("--sample", type=int, help="fuzz only so many, picked by the seed")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--baselines", type=Path, help="the folder that `explore` writes")
    parser.add_argument("--baseline-seconds", type=float, default=30)
    parser.add_argument("--seconds", type=float, default=5, help="for each mutant")
    parser.add_argument("--compiles", type=int, default=8)
    parser.add_argument("--large-gb", type=float, default=0)
    parser.add_argument("--limit", type=float, default=math.inf, help="seconds in all")
    options = parser.parse_args()
    if options.step == "explore" and not (options.baselines and options.baselines.is_dir()):
        parser.error("explore needs --baselines, a folder that exists")
    if options.step == "sum":
        return summarise(read(options.labels), read(*options.results))
    os.environ["FUZZKERN_CPU_DISGUISE"] = "1"  # So that launchers take their paths for a GPU.
    with start_zygote(options.device) as zygote:
        {"label": label, "explore": explore, "kill": kill}[options.step](options, zygote)


if __name__ == "__main__":
    sys.exit(main())
