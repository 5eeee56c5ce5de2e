"""No worker is forked from a process whose CUDA driver has started. The driver here is a mock."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from fuzzkern.backends import devices
from fuzzkern.errors import UsageError
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.sources import Source
from fuzzkern.model.executor import Effort, ExecRequest, verdict_of
from fuzzkern.workers.catalogue import describe
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.settings import Limits
from fuzzkern.workers.zygotes import start_zygote
from tests.support import ROOT, write_harness

pytestmark = pytest.mark.skipif(
    torch.cuda._is_compiled() or not shutil.which("gcc"), reason="needs gcc, and torch for CPUs"
)
# Like the real one, it is of no use in a fork of the process that started it.
DRIVER = """
#include <unistd.h>
static pid_t owner;
int cuDeviceGetCount(int *count) { *count = 1; return owner == getpid() ? 0 : 3; }
int cuInit(unsigned flags) { if (!owner) owner = getpid(); return owner == getpid() ? 0 : 3; }
"""
HARNESS = """
import ctypes, time
driver = ctypes.CDLL({library!r})
driver.cuInit(0)
time.sleep(0.4)  # Slow enough to earn a zygote of its own.

@fk.target(reference=lambda x: -x, inputs={{"x": fk.tensor("4")}})
def negate(x):
    assert driver.cuInit(0) == 0, "forked after the driver had started"
    return -x
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{built.name}", "-xc", "-", "-o", built]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(built)


def assert_passes(zygote, harness):
    (target,) = describe(zygote, Source(str(harness)))
    executor = WorkerExecutor(target, Limits(), None)
    try:
        request = ExecRequest(nominal_case(target.domain), effort=Effort.SEARCH)
        verdict = verdict_of(executor, request)
    finally:
        executor.close()
    assert (verdict.outcome, verdict.violations) == ("judged", ())


def test_asking_neither_loads_nor_starts_the_driver(library):
    script = """if True:
        import ctypes
        from fuzzkern.backends.devices import driver_started
        print(driver_started(), "libcuda" in open("/proc/self/maps").read())
        driver = ctypes.CDLL("libcuda.so.1")
        print(driver_started(), driver_started())
        driver.cuInit(0)
        print(driver_started())
    """
    environment = os.environ | {"LD_LIBRARY_PATH": os.path.dirname(library)}
    said = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=ROOT)
    assert said.split() == [b"False"] * 4 + [b"True"]


def test_a_harness_may_start_the_driver_as_it_is_imported(zygote, library, tmp_path):
    assert_passes(zygote, write_harness(tmp_path, HARNESS.format(library=library)))


def test_workers_start_even_if_the_zygote_has_started_the_driver(library, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(f"import ctypes; ctypes.CDLL({library!r}).cuInit(0)")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    with start_zygote("cpu") as started:
        assert_passes(started, write_harness(tmp_path, HARNESS.format(library=library)))


@pytest.fixture
def cuda_build(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    devices._count_in_fork.cache_clear()
    yield
    devices._count_in_fork.cache_clear()


@pytest.mark.parametrize(("listed", "count"), [(-1, 2), (8, 2), (1, 1), (0, 0)])
def test_another_process_counts_where_nvml_cannot(cuda_build, monkeypatch, listed, count):
    here = os.getpid()
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: listed)
    ask_driver = lambda: 2 if os.getpid() != here else pytest.fail("it started here")  # noqa: E731
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", ask_driver, raising=False)
    assert devices.gpu_count() == count


def test_a_driver_that_fails_is_not_taken_for_no_gpu(cuda_build, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: -1)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: os._exit(9), raising=False)
    with pytest.raises(UsageError, match="cannot count the GPUs"):
        devices.gpu_count()
