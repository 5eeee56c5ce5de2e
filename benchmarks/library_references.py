"""Judges libraries' own references, loaded unchanged from checkouts, against themselves.

python -m benchmarks.library_references --liger DIR --fla DIR --vllm DIR --transformers DIR

Each reference is the kernel too, in float32 and bfloat16, on the fuzzer's own random cases. It is
to raise no alarm, to leave under 5% of them unjudged, and to expose a 5% error in one element:
in float32, and in bfloat16 too unless its own run needs `precision="dtype"`.
flash-linear-attention's and vLLM's references need einops.
"""

import argparse
import random
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

import fuzzkern as fk
from benchmarks.library_contracts import LIBRARIES
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.fuzzer import mutate
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.model.executor import Effort, ExecRequest, When, verdict_of
from fuzzkern.model.places import outputs_of

DTYPES = ("float32", "bfloat16")
UNJUDGED = ("undecidable", "unsettled", "invalid")
MOST_UNJUDGED = 0.05
EXPOSING_CASES = 20


def declared(kernel, reference, contract):
    declare = fk.target(reference=reference, dtypes=DTYPES, name="reference", **contract)
    return declare(lambda **inputs: kernel(**inputs))


def with_error(reference):
    """5% too large in the first floating output's median element, of those that are not zero."""

    def kernel(**inputs):
        outputs = outputs_of(reference(**inputs))
        at = next(
            i for i, out in enumerate(outputs) if out.is_floating_point() and out.itemsize > 1
        )
        sizes = outputs[at].detach().abs().flatten()
        factors = torch.ones(len(sizes))
        if (nonzero := sizes[sizes > 0]).numel():
            factors[(sizes == nonzero.median()).int().argmax()] = 1.05
        outputs[at] = (outputs[at] * factors.view(outputs[at].shape)).to(outputs[at].dtype)
        return tuple(outputs)

    return kernel


def cases(target, count, seed):
    """The ordinary case, then fresh cases and mutations of them, as a search draws them."""
    context = mutate.Context(target.domain, random.Random(seed))
    yield nominal_case(target.domain)
    for turn in range(count - 1):
        case = mutate.fresh(context)
        yield mutate.mutate(case, context) if turn % 2 else case


def judged(target, case):
    """As a search does it: a suspect is examined again, with no short cut."""
    executor = InProcessExecutor(target, "cpu")
    verdict = verdict_of(executor, ExecRequest(case, effort=Effort.SEARCH, repeats=When.NEVER))
    return verdict_of(executor, ExecRequest(case)) if verdict.violations else verdict


def cases_to_expose(reference, contract, dtype, options):
    """How many cases it took to find the planted error, or None."""
    target = declared(with_error(reference), reference, contract | {"grad": []})
    for count, case in enumerate(cases(target, EXPOSING_CASES, options.seed), 1):
        violations = judged(target, replace(case, dtype=dtype)).violations
        if any(violation.kind == "value" for violation in violations):
            return count
    return None


def measure(name, reference, contract, options):
    target, counts = declared(reference, reference, contract), Counter()
    for case in cases(target, options.cases, options.seed):
        verdict = judged(target, case)
        counts[verdict.outcome] += 1
        counts["alarms"] += bool(verdict.violations)
        if verdict.violations or (options.verbose and verdict.outcome != "judged"):
            said = [f"{v.gate}:{v.kind} {v.place}: {v.message}" for v in verdict.violations]
            print(name, case.dtype, verdict.note, *said, file=sys.stderr)
            print(case.dumps(), file=sys.stderr)
    return counts, [cases_to_expose(reference, contract, dtype, options) for dtype in DTYPES]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for library in LIBRARIES:
        parser.add_argument(f"--{library}", type=Path, metavar="DIR", help="a checkout")
    parser.add_argument("names", nargs="*", help="only references with one of these in their name")
    parser.add_argument("--cases", type=int, default=100, help="for each reference")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="print each unjudged case")
    options = parser.parse_args()
    roots = {name: root.resolve() for name in LIBRARIES if (root := getattr(options, name))}
    if not roots:
        parser.error("give the checkout of at least one library")
    try:
        references = [
            (lib, *entry) for lib, root in roots.items() for entry in LIBRARIES[lib](root)
        ]
    except (OSError, LookupError, ImportError) as error:
        parser.error(str(error))
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    columns = ["library", "reference", *UNJUDGED, "false alarms"]
    columns += [f"cases to expose 5%, {dtype}" for dtype in DTYPES]
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    totals, met = Counter(), []
    for library, name, reference, contract in references:
        if options.names and not any(part in name for part in options.names):
            continue
        counts, exposed = measure(name, reference, contract, options)
        unjudged = [counts[outcome] for outcome in UNJUDGED]
        cells = (
            library,
            name,
            *unjudged,
            counts["alarms"],
            *(n or f"over {EXPOSING_CASES}" for n in exposed),
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        few = sum(unjudged) < MOST_UNJUDGED * options.cases
        # Where every intermediate may be bfloat16, a few steps have a budget of more than 5%.
        found = exposed[0] and (exposed[1] or "precision" in contract)
        met.append(bool(few and found and not counts["alarms"]))
        totals["exposed in bfloat16"] += bool(exposed[1])
        totals += counts
    total = len(met) * options.cases
    print(f"\n{sum(met)} of {len(met)} references meet all three aims.")
    print(f"{totals['exposed in bfloat16']} expose the error in bfloat16 too. Of {total} cases:")
    print(", ".join(f"{totals[key]} {key}" for key in (*UNJUDGED, "alarms")))
    sys.exit(not met or not all(met))


if __name__ == "__main__":
    main()
