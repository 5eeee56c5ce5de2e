"""On a GPU: whatever has started the CUDA driver, and however the device is named, workers run."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.audit.pairs import candidate, reference
from tests.support import ROOT, write_harness

pytestmark = pytest.mark.gpu
TARGET = """
@fk.target(reference=lambda x: 2 * x, inputs={"x": fk.tensor("N")}, dims={"N": (1, 64)})
def double(x):
    assert x.is_cuda
    return 2 * x
"""
SLOW = "import time; time.sleep(0.4)\n"
"""Enough for the harness to be offered a zygote of its own."""
FEW_CASES = ("--device", "cuda", "--cases", 30, "--seed", 1, "--workers", 1)


def python(folder, *arguments, code=0, **variables):
    """Without the setting of conftest.py, under which `is_available` would start nothing."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTORCH_NVML_BASED_CUDA_CHECK"}
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(folder), str(ROOT), os.environ.get("PYTHONPATH")])
    )
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment | variables,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def test_only_starting_the_driver_counts_as_starting_it(tmp_path):
    script = """if True:
        import os, torch
        from fuzzkern.backends import devices
        torch.cuda._device_count_nvml = lambda: -1
        print(devices.driver_started(), devices.gpu_count() > 0, devices.driver_started())
        if not (child := os.fork()):
            os._exit(int(torch.ones(7, device="cuda").sum()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        print(torch.cuda.is_available(), torch.cuda.is_initialized(), devices.driver_started())
    """
    assert python(tmp_path, "-c", script).split() == [
        *("False", "True", "False", "7", "True", "False", "True")
    ]


def test_check_after_is_available(tmp_path):
    calls = """
if __name__ == "__main__":
    fk.check(double, {"x": torch.randn(5)}, device="cuda")
    print("passed")
"""
    script = write_harness(tmp_path, f"assert torch.cuda.is_available()\n{TARGET}{calls}")
    assert "passed" in python(tmp_path, script)


@pytest.mark.parametrize(
    "query",
    [
        "torch.get_device_module()",
        "import triton; triton.runtime.driver.active.get_current_target()",
    ],
)
def test_a_harness_that_starts_the_driver_as_it_is_imported(tmp_path, query):
    harness = write_harness(tmp_path, f"{SLOW}{query}\n{TARGET}")
    python(tmp_path, "-m", "fuzzkern", "run", "--target", harness, *FEW_CASES)


def test_pytest_after_the_driver_has_started(tmp_path):
    write_harness(tmp_path, f"{SLOW}torch.cuda.get_device_capability()\n{TARGET}", "test_it.py")
    options = ("-p", "fuzzkern.pytest_plugin", "--fuzzkern-cases=30", "--fuzzkern-device=cuda")
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "1 passed" in python(tmp_path, "-m", "pytest", *options, "test_it.py", **alone)


def test_a_gpu_that_is_named_by_uuid_and_counted_without_nvml(tmp_path):
    """NVML gives -1 for a MIG id too."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'fuzzkern.workers.zygote' in ' '.join(sys.orig_argv):\n"
        "    import torch; torch.cuda._device_count_nvml = lambda: -1\n"
    )
    uuid = str(torch.cuda.get_device_properties(0).uuid)
    check = f"    assert str(torch.cuda.get_device_properties(x.device).uuid) == {uuid!r}\n"
    text = TARGET.replace("    return", f"{check}    return")
    harness = write_harness(tmp_path, f"{SLOW}torch.cuda.is_available()\n{text}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    named = {"CUDA_VISIBLE_DEVICES": visible if visible.startswith("MIG-") else f"GPU-{uuid}"}
    python(tmp_path, "-m", "fuzzkern", "run", "--target", harness, *FEW_CASES, **named)


def test_an_audit_confirms_each_finding_in_a_fresh_worker(tmp_path):
    forward = f"""
        print(os.getpid(), file=open({str(tmp_path / "pids")!r}, "a"))
        return (x.clamp_(min=0) + 1).double()
    """
    (tmp_path / "reference.py").write_text(reference(before="torch.get_device_module()"))
    (tmp_path / "candidate.py").write_text(candidate(forward, before="torch.cuda.is_available()"))
    options = ("--device", "cuda", "--seconds", 0.01, "--shrink-seconds", 0, "--json")
    command = ("-m", "fuzzkern", "audit", "reference.py", "candidate.py", *options)
    findings = json.loads(python(tmp_path, *command, code=1))["findings"]
    assert len(findings) > 1
    assert len(set((tmp_path / "pids").read_text().split())) > len(findings)
