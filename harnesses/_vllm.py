"""vLLM's Triton kernels and its tests' references, from the folder in FUZZKERN_VLLM_SOURCE."""

import os
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from _source_folder import SourceFolder

VERSION = "0.36.0"
VARIABLE = "FUZZKERN_VLLM_SOURCE"
VALUES = (-1e4, 1e4)
"""Beyond a model's weights and activations, and too small for their products to overflow."""


class _Platform:
    """vLLM's `current_platform` for an NVIDIA GPU, without its compiled extension."""

    def is_cuda(self) -> bool:
        return True

    def _no(self, *_: object) -> bool:
        return False

    is_rocm = is_xpu = is_fp8_fnuz = is_integrated_gpu = _no
    is_cuda_alike = _no
    """Launchers ask this before they prefer a compiled kernel to the Triton one."""

    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

    def get_device_name(self, device_id: int = 0) -> str:
        return torch.cuda.get_device_name()

    def is_device_capability_family(self, capability: int) -> bool:
        return torch.cuda.get_device_capability()[0] == capability // 10


class _SilentLogger:
    """Launchers warn for each shape that has no tuned config."""

    def _drop(self, *_: object, **__: Any) -> None:
        pass

    debug_once = info = info_once = warning = warning_once = _drop


def _open() -> SourceFolder:
    needs = f"needs vLLM {VERSION}: unpack its source distribution and set {VARIABLE} to the folder"
    if not os.environ.get(VARIABLE):
        raise ImportError(needs)
    root = Path(os.environ[VARIABLE]).expanduser().resolve()
    if not (root / "vllm" / "_version.py").is_file():
        raise ImportError(f"{needs} ({root} has no vllm/_version.py)")
    folder = SourceFolder(root, ["vllm", "tests"])
    if (found := folder.load("vllm._version", "__version__")) != VERSION:
        raise ImportError(f"{needs} ({root} has {found})")
    unset = dict.fromkeys(["VLLM_TRITON_USE_TD", "VLLM_TUNED_CONFIG_FOLDER"])
    folder.replace("vllm", envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False, **unset))
    folder.replace("vllm.logger", init_logger=lambda _: _SilentLogger())
    folder.replace("vllm.platforms", current_platform=_Platform())
    folder.replace("vllm.triton_utils", triton=triton, tl=tl)
    folder.replace("vllm.utils.deep_gemm", is_deep_gemm_e8m0_used=lambda: False)
    folder.replace("vllm.utils.platform_utils", re=re)  # It uses `regex` for one plain pattern.
    return folder


source = _open()
