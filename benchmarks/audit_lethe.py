"""Runs the paper's verifier on the pairs that a workdir has audited, at the same reduced sizes.

    python -m benchmarks.audit_lethe PATH/TO/lethe WORKDIR > lethe.jsonl

Autotuned kernels take their first config, as in the audit.
"""

import argparse
import ast
import json
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzzkern.audit.batch import Journal
from fuzzkern.backends.devices import activate, prepare
from fuzzkern.store.workdir import Workdir, slug
from fuzzkern.synth.plan import Plan

TIMEOUT = 90


def reduced_source(result, workdir):
    from fuzzkern.synth.dims import values_of
    from fuzzkern.synth.literals import Resizable

    harness = ast.parse((workdir / "audit" / slug(result.target) / "harness.py").read_bytes())
    plan = Plan.from_json(ast.literal_eval(harness.body[-1].value.keywords[-1].value))
    values = dict(values_of(plan.sizes, result.reduced))
    return Resizable(Path(result.reference), "reference").source(values)


def verify(result, workdir, device, pipe):
    from lethe.verifier.audit_harness import audit_worker

    activate(device)
    sources = reduced_source(result, workdir), Path(result.candidate).read_text()
    pipe.send_bytes(json.dumps(audit_worker(*sources, {"device": device})).encode())


def apart(result, workdir, device):
    ours, theirs = multiprocessing.Pipe(duplex=False)
    arguments = (result, workdir, device, theirs)
    process = multiprocessing.get_context("fork").Process(target=verify, args=arguments)
    process.start()
    process.join(TIMEOUT)
    process.kill()
    said = json.loads(ours.recv_bytes()) if ours.poll() else {"status": "crashed or timed out"}
    failed = [gate for gate, result in said.get("gates", {}).items() if result["status"] == "fail"]
    rejects = bool(failed or said.get("output_aliasing")) or said["status"].startswith("cand_")
    row = {"id": result.id, "audit": result.verdict, "rejects": rejects, "failed": failed}
    print(json.dumps(row | said) + "\n", end="", flush=True)  # One write, as threads share it.
    return result.verdict, "rejects" if rejects else said["status"].replace("gated", "accepts")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lethe", type=Path)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", type=int, default=1)
    given = parser.parse_args()
    device = prepare(given.device)
    sys.path.insert(0, str(given.lethe / "src"))
    import lethe.verifier.audit_harness  # noqa: F401  Once, before the forks.

    import fuzzkern.synth.dims  # noqa: F401

    results = [
        result for result in Journal(Workdir(given.workdir)).results.values() if result.reduced
    ]
    results.sort(key=lambda result: result.verdict != "pass")
    with ThreadPoolExecutor(given.workers) as pool:
        cells = list(pool.map(lambda result: apart(result, given.workdir, device), results))
    for ours, theirs in sorted(set(cells)):
        print(f"audit: {ours}, verifier: {theirs}: {cells.count((ours, theirs))}", file=sys.stderr)


if __name__ == "__main__":
    main()
