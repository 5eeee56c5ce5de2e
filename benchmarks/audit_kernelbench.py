"""Compares the audit's "KernelBench's check" with KernelBench's own evaluator, pair by pair.

    python -m benchmarks.audit_kernelbench PATH/TO/KernelBench MANIFEST ANSWERS.jsonl

MANIFEST is from `audit_corpus`. Both sides run at the audit's reduced size, which the evaluator
gets written into the task's source: at a declared size it draws gigabytes on the host. Answers are
added to ANSWERS, and several runs add up. The evaluator needs pydantic. With `--device cpu` it gets
a stand-in for its GPU, and the sizes are the least that the audit uses.
"""

import argparse
import contextlib
import importlib
import io
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

from benchmarks.common import add_row, rows_of

UNUSED = ("requests", "dotenv", "openai", "litellm", "tqdm")
"""KernelBench imports these to ask language models. The evaluator calls none."""


def audits_check(device, reference, candidate):
    """The check's answer, with the task's source at the size that it ran at."""
    from fuzzkern.backends import devices

    devices.activate(device := devices.prepare(device))
    from fuzzkern.audit.result import TOLERANCES
    from fuzzkern.audit.session import Session
    from fuzzkern.model.clock import Clock
    from fuzzkern.synth.dims import values_of
    from fuzzkern.synth.literals import Resizable
    from fuzzkern.synth.plan import Plan

    with tempfile.TemporaryDirectory() as folder:
        session = Session(device, Clock(), str(reference), str(candidate), f"{folder}/harness.py")
        plan = Plan.from_json(session.survey(8 * 2**30)["plan"])
        session.adopt(plan.to_json())
        answer = session.loose(dims := plan.smaller if device == "cpu" else plan.reduced)
    passed = answer["gap"] is not None and answer["gap"] <= TOLERANCES[plan.dtypes[0]]
    source = Resizable(reference, "task").source(dict(values_of(plan.sizes, dims)))
    return answer | {"passed": passed, "source": source}


def evaluators_check(root, device, source, candidate, backend):
    import torch

    if "kernelbench" not in sys.modules:
        sys.modules.update({name: mock.MagicMock() for name in UNUSED})
        package = sys.modules["kernelbench"] = ModuleType("kernelbench")
        package.__path__ = [str(root / "src" / "kernelbench")]
    evaluator = importlib.import_module("kernelbench.eval")
    options = {"num_correct_trials": 5, "device": torch.device("cuda:0"), "backend": backend}

    def evaluate():
        try:
            result = evaluator.eval_kernel_against_ref(source, candidate.read_text(), **options)
        except Exception as error:  # Its scripts count that as a failure.
            return False, {"runtime_error": error}
        return bool(result and result.correctness), result.metadata if result else {}

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        passed, said = without_a_gpu(evaluator, evaluate) if device == "cpu" else evaluate()
    said = {key: str(value)[:200] for key, value in said.items()}
    return {"passed": passed, "said": said, "lost": "CUDA error" in str(said)}


def without_a_gpu(evaluator, evaluate):
    """The evaluator's calls of `torch.cuda` do nothing, and its tensors stay on the CPU. As in the
    audit, Triton is interpreted, and a candidate that refuses CPU tensors is told otherwise."""
    import torch

    from fuzzkern.backends import devices

    devices.activate(devices.prepare("cpu"))
    from fuzzkern.backends.fake_cuda import faking_cuda
    from fuzzkern.synth.modules import Relocated

    evaluator.torch = SimpleNamespace(**vars(torch) | {"cuda": mock.MagicMock()})
    with Relocated("cpu"):
        passed, said = evaluate()
    if "runtime_error" not in said:
        return passed, said
    with faking_cuda():
        return evaluate()


class Side:
    """A process for one side, so that neither affects the other. It is replaced when it dies,
    outlasts `seconds` or faults its device."""

    def __init__(self, seconds):
        self._context, self._pool = multiprocessing.get_context("forkserver"), None
        self._context.set_forkserver_preload(["torch"])
        self._seconds = seconds

    def call(self, *job):
        """The job's answer. It has no "passed" if the job could not be run."""
        if not self._pool:
            self._pool = ProcessPoolExecutor(1, self._context)
            self._pid = self._pool.submit(os.getpid).result()
        future = self._pool.submit(*job)
        try:
            error = future.exception(self._seconds)
        except TimeoutError:
            os.kill(self._pid, signal.SIGKILL)
            answer = {"why": f"it took over {self._seconds} s", "lost": True}
        else:
            answer = {"why": repr(error)[:300], "lost": True} if error else future.result()
        if answer.pop("lost"):
            self._pool.shutdown()
            self._pool = None
        return answer


def compare(rows, given):
    ours, theirs = Side(given.timeout), Side(given.timeout)
    end = time.monotonic() + 60 * given.minutes
    for row in rows:
        if time.monotonic() > end or len(compared(given.answers)) >= given.count:
            return
        began = time.monotonic()
        reference, candidate = (given.manifest.parent / row[r] for r in ("reference", "candidate"))
        mine, other = ours.call(audits_check, given.device, reference, candidate), {}
        if source := mine.pop("source", None):
            job = given.kernelbench, given.device, source, candidate, row["language"]
            other = theirs.call(evaluators_check, *job)
        add_row(given.answers, {"id": row["id"], "ours": mine, "theirs": other})
        answers = f"{mine.get('passed')!s:6}{other.get('passed')!s:6}"
        print(f"{time.monotonic() - began:6.1f} s  {answers}{row['id']}", flush=True)


def compared(answers):
    rows = rows_of(answers).values()
    return [row for row in rows if "passed" in row["ours"] and "passed" in row["theirs"]]


def report(answers):
    rows, both = rows_of(answers).values(), compared(answers)
    cells = Counter((row["ours"]["passed"], row["theirs"]["passed"]) for row in both)
    print(f"both sides ran on {len(both)} of {len(rows)} pairs")
    print(f"both pass {cells[True, True]}, and both fail {cells[False, False]}")
    for row in rows:
        if row not in both or row["ours"]["passed"] != row["theirs"]["passed"]:
            print(f"{row['id']}\n  ours: {row['ours']}\n  KernelBench's: {row['theirs']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("kernelbench", "manifest", "answers"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--minutes", type=float, default=1e6)
    parser.add_argument("--timeout", type=float, default=120, help="for each side of a pair")
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args()
    listed = [row for row in rows_of(given.manifest).values() if "workloads" not in row]
    known = rows_of(given.answers)
    compare([row for row in listed if row["id"] not in known], given)
    report(given.answers)


if __name__ == "__main__":
    main()
