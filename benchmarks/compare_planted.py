"""What does `fk.compare` make of the planted faults and the controls, from one ordinary call?

python -m benchmarks.compare_planted [--cases N] [NAME ...]

The example is the customary test's: contiguous float32 `randn` at the harness's nominal shape.
Each fault's harness finds it (benchmarks/planted_faults.py), so the share is of all the faults.
A report counts only if it has the fault's gate, or is a wrong result where the fault gives one.
"""

import argparse
import contextlib
import io
import sys
import warnings
from collections import Counter

from fuzzkern.backends.devices import prepare
from fuzzkern.model.gates import WRONG_RESULT
from fuzzkern.model.symptoms import family
from tests.quality.catalogue import BY_NAME, CONTROLS, FAULTS, ordinary_inputs

LEAST_FOUND = 0.8
WRONG_RESULT_GATES = ("CMP", "ORD-01", "ORD-03", "PRC", "EXC", "LAY", "MEM-01", "MEM-02")


def compared(entry, options):
    from fuzzkern.api import compare

    target = entry.load()
    inputs = ordinary_inputs(target, options.device, seed=0)
    for name in target.grad:
        inputs[name].requires_grad_()
    settings = {"cases": options.cases, "seed": options.seed, "timeout": options.timeout}
    # A worker for each takes longer than the cases do, and only these need one.
    settings["isolate"] = entry.cpu_only or options.isolate
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            return compare(target.kernel, target.reference, **inputs, fuzzkern=settings)
    except AssertionError as error:
        return error.comparison


def outcome(found, gate):
    """For a control, whose gate is None, any report counts."""

    def counts(violation):
        if gate in (None, violation.gate):
            return True
        return family(violation) == WRONG_RESULT and gate.startswith(WRONG_RESULT_GATES)

    if found.untested:
        return "not tested"
    if any(counts(finding.violation) for finding in found.failing):
        return "raises"
    if any(counts(failure.violation) for failure in found.outside):
        return "outside"
    return "something else" if found.failing or found.outside else "quiet"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help='or "faults", or "controls"')
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=10)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--isolate", action="store_true", help="give every kernel a worker")
    options = parser.parse_args()
    options.device = prepare(options.device)
    groups = {"faults": FAULTS, "controls": CONTROLS}
    entries = [e for name in options.names or groups for e in groups.get(name) or [BY_NAME[name]]]
    print("| kernel | expected | result | cases | what it says |\n" + "| --- " * 5 + "|")
    faults, controls = Counter(), Counter()
    for entry in (e for e in entries if options.device == "cpu" or not e.cpu_only):
        found = compared(entry, options)
        result = outcome(found, entry.gate or None)
        (faults if entry.gate else controls)[result] += 1
        said = [f"{f.gate}:{f.kind}" for f in found.failing]
        said += [f"{o.violation.gate}:{o.violation.kind} given {o.needs[0]}" for o in found.outside]
        cells = (entry.name, entry.gate or "", result, found.counts["cases"], "; ".join(said))
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(f"\nfaults: {dict(faults)}\ncontrols: {dict(controls)}")
    is_short = faults["raises"] + faults["outside"] < LEAST_FOUND * faults.total()
    sys.exit(is_short or controls["raises"] + controls["not tested"] > 0)


if __name__ == "__main__":
    main()
