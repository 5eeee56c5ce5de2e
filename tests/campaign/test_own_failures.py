"""An exception in fuzzkern's own code is never a pass, and never a finding."""

import json
import subprocess
import sys

import pytest
import torch

import fuzzkern as fk
from fuzzkern.store.workdir import Workdir
from tests.support import ROOT, write_harness

SABOTAGED = """
import pkgutil

def explode(*arguments, **options):
    raise ValueError("injected")

if {condition}:
    owner, _, name = {stage!r}.rpartition(".")
    assert hasattr(pkgutil.resolve_name(owner), name)
    setattr(pkgutil.resolve_name(owner), name, explode)

@fk.target(reference=lambda x: x.exp().sum(-1) - x.sum(-1) * 1.6, grad=["x"], dtypes=["float32"],
           inputs={{"x": fk.tensor("M N", range=(0, 2))}}, dims={{"M": (1, 64), "N": (1, 64)}})
def sums(x):
    try:
        zeros = torch.zeros_like(x)
    except Exception:  # A launcher's own fallback must not swallow the failure.
        zeros = 0
    return (x + zeros).exp().sum(-1) - x.sum(-1) * 1.6 + {error}
"""
BUILDING = ["fuzzkern.inputs.build.tensor_values"]
JUDGING = [
    "fuzzkern.runtime.reference.expected.Evaluation._copy",
    "fuzzkern.runtime.reference.expected.overlap",
    "fuzzkern.runtime.memory.Buffer.fill",
    "fuzzkern.runtime.modes.GuardedAllocations._is_ordinary",
    "fuzzkern.runtime.kernel.collect",
    "fuzzkern.runtime.kernel.Runner._backward",
    "fuzzkern.runtime.memory.Buffer.damage",
    "fuzzkern.oracle.elements.Pair.__init__",
    "fuzzkern.oracle.noise.Noise.unit",
    "fuzzkern.oracle.witness.Witnesses._note",
    "fuzzkern.oracle.budget_estimator.BudgetEstimator.budget",
    "fuzzkern.runtime.repeats.differing",
    "fuzzkern.executors.staleness._renewed",
    "fuzzkern.oracle.gates._outputs",
]
SEARCHING = ["fuzzkern.fuzzer.feedback.Feedback.finish", "fuzzkern.fuzzer.mutate.fresh"]


def sabotaged(folder, stage, error=0, condition="True", name="harness.py"):
    source = SABOTAGED.format(stage=stage, error=error, condition=condition)
    return write_harness(folder, source, name)


@pytest.mark.parametrize("stage", BUILDING + JUDGING + SEARCHING)
def test_a_run_raises_and_stores_no_finding(fuzz, tmp_path, stage):
    with pytest.raises(fk.InternalError, match="injected") as raised:
        fuzz(sabotaged(tmp_path, stage), cases=3, seed=1, guided=False)
    assert json.loads(raised.value.case)["dims"]
    database = Workdir(tmp_path / "workdir").database()
    assert not database.findings()
    assert not any(statistics.tested for statistics in database.statistics().values())


@pytest.mark.parametrize("stage", JUDGING)
def test_check_raises(tmp_path, stage, device):
    if device != "cpu":
        pytest.skip("once CUDA has started, the harness would sabotage this process")
    x = torch.rand(64, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    with pytest.raises(fk.InternalError, match="injected"):
        fk.check(sabotaged(tmp_path, stage), {"x": x})


def test_a_failure_while_a_suspect_is_confirmed_is_no_pass(fuzz, tmp_path):
    with pytest.raises(fk.InternalError, match="injected"):
        fuzz(sabotaged(tmp_path, "fuzzkern.workers.serve.run_request", error=1), cases=2)


def test_the_command_exits_with_70_and_keeps_the_case(cli, tmp_path):
    harness = sabotaged(tmp_path, "fuzzkern.oracle.noise.Noise.unit")
    command = cli.command("run", "--target", harness, "--cases", 2, "--device", "cpu")
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 70 and "NOT TESTED: fuzzkern itself failed" in done.stdout
    kept = [json.loads(file.read_text()) for file in tmp_path.glob("work dir/errors/sums/*")]
    assert {"M": 64, "N": 64} in [document["case"]["dims"] for document in kept]
    assert all("injected" in document["traceback"] for document in kept)


def test_pytest_fails(tmp_path):
    in_a_worker = "__name__.rpartition('.')[2].startswith('fuzzkern_harness_')"
    stage = "fuzzkern.oracle.noise.Noise.unit"
    file = sabotaged(tmp_path, stage, condition=in_a_worker, name="test_sums.py")
    options = ("-p", "fuzzkern.pytest_plugin", "--fuzzkern-cases=2", "--fuzzkern-device=cpu")
    command = [sys.executable, "-m", "pytest", *options, f"--rootdir={tmp_path}", file]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 1 and "fuzzkern itself failed" in done.stdout
