"""Has SGLang compile its CUDA C++ kernels with the PTX and line numbers that probes need."""

import functools
import os

from _libraries import require


@functools.cache
def build_with_ptx() -> None:
    """Call it in a target, since it asks for the GPU. The machine code stays the same."""
    arch = require("sglang.kernels.jit.utils.arch").resolve_compile_arch()
    virtual = f"compute_{arch.major}{arch.minor}{arch.suffix}"
    flags = os.environ.get("NVCC_APPEND_FLAGS", "")
    # SGLang's cache key leaves out nvcc's variables, so these builds need their own folder.
    folder = require("sglang.kernels.jit.utils.compile.cache").cache_root() / "with-ptx"
    os.environ.update(
        NVCC_APPEND_FLAGS=f"{flags} -gencode=arch={virtual},code={virtual}".strip(),
        SGLANG_JIT_CACHE_DIR=str(folder),
        SGLANG_JIT_ENABLE_LINEINFO="1",
    )
