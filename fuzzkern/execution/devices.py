"""Chooses the device and readies a process for it, without starting CUDA."""

from __future__ import annotations

import os
import platform
import re
import sys

from fuzzkern.errors import UsageError


def check_name(requested: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", requested):
        raise UsageError(f"unknown device {requested!r}; use auto, cpu, cuda or cuda:N")


def prepare(requested: str) -> str:
    """Returns "cpu" or "cuda:N". Call it before Triton is imported, which fixes Triton's mode."""
    check_name(requested)
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    import torch

    count = 0 if requested == "cpu" else torch.cuda.device_count()
    index = int(requested.partition(":")[2] or 0)
    if requested.startswith("cuda") and index >= count:
        raise UsageError(
            f"--device {requested}: torch {torch.__version__} sees {count} CUDA devices"
        )
    device = f"cuda:{index}" if count else "cpu"
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1" if device == "cpu" else "0"
    from fuzzkern.execution import triton

    triton.install()
    return device


def activate(device: str) -> None:
    """In the process that will run kernels."""
    import torch

    if device != "cpu":
        torch.cuda.set_device(device)
    # One thread keeps sums in one order, and keeps the backward pass inside our hooks.
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)


def environment(device: str) -> dict[str, str]:
    import torch
    import triton

    import fuzzkern

    found = {
        "device": device,
        "fuzzkern": fuzzkern.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "platform": platform.platform(),
    }
    if device != "cpu":
        major, minor = torch.cuda.get_device_capability(device)
        found |= {"gpu": torch.cuda.get_device_name(device), "arch": f"sm_{major}{minor}"}
        found["cuda"] = str(torch.version.cuda)
    return found
