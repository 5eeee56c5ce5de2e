"""A run from a cold cache, with real compiles for sm_90 and a simulator in place of the GPU.

The interpreter may own this process, so the scenario runs in one that executes this file.
"""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HARNESS = """
import os, torch, triton, triton.language as tl
import fuzzkern as fk

TWO = tl.constexpr(2.0)

@triton.jit
def double(x):
    return x * TWO

@triton.jit
def caller(x):
    return double(x)

@triton.jit
def apply(x, out, n, BLOCK: tl.constexpr, STEP: tl.constexpr, TYPE: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    values = tl.load(x + lanes, lanes < n).to(TYPE)
    tl.store(out + lanes, values if BLOCK == 8 else STEP(values), lanes < n)

def made_at_run_time():
    @triton.jit
    def copy(x, out, n):
        lanes = tl.arange(0, 8)
        tl.store(out + lanes, tl.load(x + lanes, lanes < n), lanes < n)
    return copy

kernels = {}
spec = dict(inputs={"x": fk.tensor("N", contiguous=True)}, dtypes=["float32"], nominal={"N": 3})

@fk.target(reference=lambda x: 2 * x, dims={"N": [3, 7]}, **spec)
def wrong_when_wide(x):
    out = torch.empty_like(x)
    apply[(1,)](x, out, len(x), triton.next_power_of_2(len(x)), double, tl.float32)
    return out

@fk.target(reference=lambda x: x.clone(), dims={"N": [3]}, **spec)
def closure(x):
    out = torch.empty_like(x)
    if not kernels:
        kernels["copy"] = made_at_run_time()
    kernels["copy"][(1,)](x, out, len(x))
    return out
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cold")
    search = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": f"{folder}/cache"}
    environment = os.environ | variables | {"PYTHONPATH": search, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, __file__, folder]
    return json.loads(subprocess.check_output(command, env=environment, timeout=300))


def test_a_fault_in_a_variant_that_is_not_compiled_yet_is_found(seen):
    assert seen["wrong_when_wide"]["failing sizes"] == [7]


def test_only_compile_workers_compile_a_kernel_that_its_module_holds(seen):
    assert seen["wrong_when_wide"]["compiled by"] == ["compile worker"]
    assert seen["wrong_when_wide"]["kernels"] == {"apply": "probes"}


def test_a_kernel_made_at_run_time_is_compiled_by_running_its_case(seen):
    assert seen["closure"]["compiled by"] == ["spare worker"]
    assert seen["closure"]["kernels"] == {"copy": "probes"}


def test_a_cache_key_does_not_depend_on_which_kernel_came_first(seen):
    assert seen["keys"][0] == seen["keys"][1]


def scenario(folder):
    import traceback

    import triton

    from fuzzkern.backends.triton import install
    from fuzzkern.campaign.campaign import Campaign
    from fuzzkern.campaign.triage_loop import TriageLoop
    from fuzzkern.harness.loading import load
    from fuzzkern.harness.sources import resolve
    from fuzzkern.store.workdir import Workdir
    from fuzzkern.workers.catalogue import describe_all
    from fuzzkern.workers.settings import Settings
    from fuzzkern.workers.zygotes import forked_zygote
    from tests.backends.triton import simulator

    def note_who_compiles(*, src, cache_hit, **_):
        callers = {frame.name for frame in traceback.extract_stack()}
        roles = {"compile_build": "compile worker", "run_request": "spare worker"}
        if not cache_hit:
            role = next((role for caller, role in roles.items() if caller in callers), "search")
            (folder / f"{src.name}.{role}").touch()

    install()
    triton.runtime.driver.set_active(simulator.driver())
    triton.knobs.compilation.listener = note_who_compiles
    (folder / "harness.py").write_text(HARNESS)
    (source,) = resolve(str(folder / "harness.py"))
    first, second = (runpy.run_path(source.location, run_name="twice") for _ in range(2))
    assert second["double"].cache_key
    failing, seen = set(), {"keys": [module["caller"].cache_key for module in (first, second)]}
    TriageLoop._take = lambda loop, suspect: failing.add(suspect.case.dims["N"])
    with forked_zygote(load(source)) as zygote:
        for target, kernel in zip(describe_all(zygote, [source]), ("apply", "copy"), strict=True):
            campaign = Campaign([target], Settings(seconds=120, compilers=2), Workdir(folder))

            def watch(progress, campaign=campaign):
                if failing and any(each.counts["judged"] > 10 for each in progress.targets):
                    campaign.interrupt()

            (statistics,) = campaign.run(watch).targets
            roles = sorted(path.suffix[1:] for path in folder.glob(f"{kernel}.*"))
            seen[target.name] = {"compiled by": roles, "kernels": statistics.kernels}
            seen[target.name]["failing sizes"] = sorted(failing)
    return seen


if __name__ == "__main__":
    print(json.dumps(scenario(Path(sys.argv[1]))))
