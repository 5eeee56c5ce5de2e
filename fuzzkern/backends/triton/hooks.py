"""Putting the hooks in place, once a process."""

from __future__ import annotations

import functools
from contextlib import nullcontext


@functools.cache
def install() -> None:
    """Hook Triton and `torch.compile`, before any kernel is imported. It does not start CUDA."""
    import triton

    from fuzzkern.backends.triton import autotune
    from fuzzkern.runtime import torch_compile

    torch_compile.install()
    autotune.install()
    if triton.knobs.runtime.interpret:
        from fuzzkern.backends.triton.interpreter import language, launch

        language.install()
        launch.install()
        _add_cpu_device_guard()
    else:
        from fuzzkern.backends.triton import compiled

        compiled.install()


def self_test() -> None:
    """Raise RuntimeError, naming the hook, if this release of Triton has broken one."""
    from fuzzkern.backends.triton import selftest

    selftest.run()


def _add_cpu_device_guard() -> None:
    """Libraries enter `torch.<backend>.device(index)`, which the CPU backend lacks."""
    import torch

    vars(torch.cpu).setdefault("device", lambda index=None: nullcontext())
