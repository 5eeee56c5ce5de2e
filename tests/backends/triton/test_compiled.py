"""The hooks round compiled kernels, with a stub in place of the GPU's driver.

The interpreter may own this process, so the scenario runs in one that executes this file.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    search = os.pathsep.join([str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")])
    environment = {
        **os.environ,
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("cache")),
        "PYTHONPATH": search,
    }
    output = subprocess.check_output([sys.executable, __file__], env=environment, timeout=120)
    return json.loads(output)


def test_compiling_and_loading_are_untimed_but_launching_is_timed(seen):
    events = seen["cold"]["events"]
    assert events[:4] == [True, False, True, False]  # The binder, then the compiler.
    assert events[4:] == [True, "load", False, "launch"]
    assert seen["warm"] == {"events": ["launch"], "launches": 1, "overrun": None, "error": None}


@pytest.mark.parametrize(
    ("name", "overrun", "error"),
    [
        ("grid", ["grid", "kernel", 65_536, 65_535], "RuntimeError"),
        ("threads", ["threads", "kernel", 256, 128], "OutOfResources"),
        ("threads again", ["threads", "kernel", 256, 128], "OutOfResources"),
        ("every config", ["threads", "kernel", 256, 128], "OutOfResources"),
    ],
)
def test_overruns(seen, name, overrun, error):
    assert (seen[name]["overrun"], seen[name]["error"]) == (overrun, error)
    assert "launch" not in seen[name]["events"]


def test_a_config_that_does_not_fit_falls_through(seen):
    assert seen["one config"]["launches"] == 1
    assert seen["one config"]["overrun"] is None


def stub_driver(events):
    from triton.backends.compiler import GPUTarget

    def load_binary(*_):
        events.append("load")
        return "module", "function", 32, 0, 128

    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda *_: lambda *_: events.append("launch"),
        utils=SimpleNamespace(
            load_binary=load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
        ),
    )


def scenario():
    import triton

    from fuzzkern.backends.triton import install, self_test, tracing
    from fuzzkern.model.trace import Trace

    install()
    self_test()
    events = []
    triton.runtime.driver.set_active(stub_driver(events))

    @triton.jit
    def kernel(n):
        pass

    def observe(kernel, grid=(1,), **options):
        events.clear()
        trace, error = Trace(compiling=events.append), None
        try:
            with tracing(trace):
                kernel[grid](2, **options)
        except Exception as caught:
            error = type(caught).__name__
        overrun = trace.overrun and list(vars(trace.overrun).values())
        return {"events": events[:], "launches": trace.launches, "overrun": overrun, "error": error}

    def tuned(*warps):
        return triton.autotune([triton.Config({}, num_warps=n) for n in warps], key=[])(kernel)

    return {
        "cold": observe(kernel),
        "warm": observe(kernel),
        "grid": observe(kernel, lambda meta: (meta["n"], 65_536)),
        "threads": observe(kernel, num_warps=8),
        "threads again": observe(kernel, num_warps=8),
        "one config": observe(tuned(8, 4)),
        "every config": observe(tuned(8, 8)),
    }


if __name__ == "__main__":
    print(json.dumps(scenario()))
