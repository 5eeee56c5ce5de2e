"""`doctor`'s checks of each device, which run a small kernel as any target would be run."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fuzzkern.campaign.devices import run_job
from fuzzkern.doctor.host import Check
from fuzzkern.errors import InternalError, UsageError
from fuzzkern.harness.sources import Source
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.launcher import MachineTrouble
from fuzzkern.workers.zygotes import Zygote, start_zygote

_HARNESS = Source(str(Path(__file__).with_name("harness.py")))
_DRIVER = Path("/proc/driver/nvidia/version")
_LITTLE_MEMORY = 2 * 2**30
_OTHER_TRITON = "install a Triton from 3.6 to 3.9, best the one that your torch was built with"
_FAULT_ADVICE = (
    "mend any failure above first; on a GPU, look at nvidia-smi, and at dmesg for Xid errors"
)
_FAILURES = (Death, UsageError, InternalError, MachineTrouble)
_TRIALS = {
    "health": (
        "workers.canary:check",
        "memory can be had, and torch's operators are right",
        _FAULT_ADVICE,
    ),
    "hooks": ("doctor.harness:hooks", "fuzzkern's hooks into Triton take effect", _OTHER_TRITON),
    "launch": (
        "doctor.harness:launch",
        "a Triton kernel ran, and agreed with its reference",
        _FAULT_ADVICE,
    ),
    "probes": (
        "doctor.harness:probes",
        "masks give coverage, and a stray read is seen",
        _OTHER_TRITON,
    ),
}


def check_devices(requested: str) -> list[Check]:
    """Checks the device asked for; with "auto", every visible GPU, or else the CPU."""
    try:
        with start_zygote(requested) as zygote, ThreadPoolExecutor() as pool:
            each = pool.map(lambda name: check_device(zygote.on(name), requested), zygote.devices)
            return [check for checks in each for check in checks]
    except (UsageError, MachineTrouble) as error:
        absent = "CUDA devices" in str(error)
        advice = _why_no_gpu() if absent else "see that `python -c 'import torch, triton'` works"
        return [Check(requested, "fail", _last_line(error), advice)]


def check_device(zygote: Zygote, requested: str) -> list[Check]:
    """Runs each check in a new worker, so that one failure does not cause the next."""
    name = zygote.device
    try:
        survey = run_job(zygote, _HARNESS, "fuzzkern.doctor.harness:survey")
        checks = [_described(name, survey, requested)]
    except _FAILURES as error:
        return [Check(name, "fail", _last_line(error), _FAULT_ADVICE)]
    for trial, (job, success, advice) in _TRIALS.items():
        try:
            complaint = run_job(zygote, _HARNESS, f"fuzzkern.{job}")
        except _FAILURES as error:
            complaint = _last_line(error)
        failed = Check(f"{name} {trial}", "fail", complaint, advice)
        checks.append(failed if complaint else Check(failed.name, "ok", success))
    return checks


def _described(name: str, survey: dict[str, Any], requested: str) -> Check:
    if name != "cpu":
        memory = f"{survey['free'] / 2**30:.1f} of {survey['total'] / 2**30:.1f} GB free"
        detail = f"{survey['gpu']}, {survey['arch']}, CUDA {survey['cuda']}, {memory}"
        if survey["free"] < _LITTLE_MEMORY:
            return Check(name, "warn", detail, "end what else uses it, or give another --device")
        return Check(name, "ok", detail)
    if requested == "cpu":
        return Check(name, "ok", "Triton is interpreted")
    if not _DRIVER.exists():
        return Check(name, "warn", "no GPU, so Triton is interpreted", _why_no_gpu())
    # A night on the interpreter would look like a clean night on the GPU.
    advice = _why_no_gpu() if survey["built_for"] else "install a CUDA build of torch"
    detail = f"the NVIDIA driver is loaded, but torch {survey['torch']} sees no GPU"
    return Check(name, "fail", detail, f"{advice}; or say --device cpu")


def _why_no_gpu() -> str:
    if not _DRIVER.exists():
        return "if this box has a GPU, install the NVIDIA driver and a CUDA build of torch"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}; compare it with nvidia-smi -L"
    return "see what nvidia-smi -L lists for this user, and that torch is a CUDA build"


def _last_line(error: Exception) -> str:
    """Returns the traceback's line that names the error, without the hints that CUDA adds."""
    lines = str(error).strip().splitlines()
    return next((line for line in reversed(lines) if "Error" in line), lines[-1]).strip()
