"""Building extensions with PTX, and finding it again. It needs nvcc, but no GPU."""

import ctypes
import os
import shutil
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fuzzkern.backends.cuda import extensions, extraction, locations, recompiling
from fuzzkern.backends.cuda.shared_objects import libraries_under_test
from fuzzkern.backends.ptx import tools
from fuzzkern.backends.ptx.table import Line

SOURCE = """
__global__ void first(float* x) {
  *x = 1;
}
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("flags", "architectures"),
    [
        (["-gencode=arch=compute_90,code=sm_90"], ["90"]),
        (["-gencode", "arch=compute_90a,code=sm_90a", "-O3"], ["90a"]),
        (["-arch=compute_80", "-code=sm_86"], ["80"]),
        (["-arch=native"], ["100"]),
        (["-arch=sm_90"], []),  # nvcc keeps its PTX anyway.
    ],
)
def test_flags_only_gain_ptx_and_lines(flags, architectures):
    added = [f"-gencode=arch=compute_{each},code=compute_{each}" for each in architectures]
    native = ["-gencode=arch=compute_100,code=sm_100"]
    assert extensions.with_ptx(flags, lambda: native) == [*flags, *added, "-lineinfo"]


def test_each_kernel_is_found_in_the_ptx_of_its_own_source_and_architecture(tmp_path):
    try:
        nvcc = tools.find("nvcc")
    except tools.ToolError as error:
        pytest.skip(str(error))
    objects = []
    for n, name in enumerate(("first", "second")):
        (folder := tmp_path / name).mkdir()
        twin = f"static __global__ void twin(int* x) {{ *x = {n}; }}"
        (folder / "k.cu").write_text(
            f"{SOURCE.replace('first', name)}{twin} void* p{n} = (void*)twin;"
        )
        flags = extensions.with_ptx(["-gencode=arch=compute_90,code=sm_90"], list)
        subprocess.run([nvcc, "-c", "-Xcompiler=-fPIC", *flags, "k.cu"], cwd=folder, check=True)
        objects.append(folder / "k.o")
    subprocess.run([nvcc, "-shared", *objects, "-o", library := str(tmp_path / "l.so")], check=True)
    for name, symbol in (("first", "_Z5firstPf"), ("second", "_Z6secondPf")):
        ptx = Path(extraction.ptx_of(library, symbol, 90)).read_text()
        assert f"{name}/k.cu" in ptx and symbol in tools.assemble(ptx, "sm_90").kernels
    for symbol, architecture, why in (
        ("_Z5firstPf", 100, "no PTX for compute_100"),
        ("_Z5thirdPf", 90, "no PTX for it .*code=compute_90, or compute_90a for sm_90a"),
        ("_Z5thirdPf", 80, "no PTX for it .*code=compute_80; in a torch extension"),
        ("_Z4twinPi", 90, "several kernels"),
    ):
        with pytest.raises(extraction.NoPtx, match=why):
            extraction.ptx_of(library, symbol, architecture)
    ctypes.CDLL(library)
    assert library in libraries_under_test()


def test_an_extension_is_built_once_in_our_cache_and_its_lines_are_the_callers(tmp_path):
    built = []

    def load_inline(name, cpp_sources, cuda_sources=None, build_directory=None, verbose=False):
        folder = Path(build_directory)
        assert not (folder / "lock").exists()
        if cuda_sources and not (folder / "cuda.cu").exists():
            module._write_ninja_file(path=folder / "build.ninja", cuda_cflags=["-O3"])
            (folder / "cuda.cu").write_text(f"#include <torch/types.h>\n{cuda_sources}")
        (folder / "lock").touch()  # As if it had been killed.
        return folder

    module = SimpleNamespace(torch=torch, load=load_inline, load_inline=load_inline, __file__="")
    module._get_cuda_arch_flags = list
    module._write_ninja_file = lambda path, cuda_cflags: built.append(cuda_cflags)
    extensions.patch(module)
    theirs = tmp_path / "theirs"
    workers = [
        threading.Thread(target=module.load_inline, args=("k", "", SOURCE, theirs))
        for _ in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for worker in workers:
            step(worker)
    ours = module.load_inline("k", "", SOURCE, verbose=True)
    assert built == [["-O3", "-lineinfo"]] and not theirs.exists()
    assert extensions.redirected[str(theirs / "k.so")] == str(ours / "k.so")
    line = locations.in_python_source(Line(str(ours / "cuda.cu"), 4))
    assert Path(line.file).read_text().splitlines()[line.line - 1] == "  *x = 1;"
    assert module.load_inline("k", "", SOURCE + " ") != ours
    assert module.load_inline("k", "for the CPU", None, tmp_path) == tmp_path


def test_a_library_without_device_code_has_no_ptx_and_a_missing_file_is_an_error(tmp_path):
    assert extraction.ptx_modules(torch._C.__file__) == []
    with pytest.raises(tools.ToolError, match="Could not open"):
        list(extraction._dump(str(tmp_path / "gone.so")))


NINJA = """
rule cuda_compile
  command = nvcc -MD -MF $out.d -c -c $in -o $out --compiler-options '-fPIC' {code}
build k.o: cuda_compile {project}/k.cu
"""


def test_an_extension_without_ptx_is_compiled_again_while_its_sources_are_unchanged(tmp_path):
    if not (shutil.which("nvcc") and shutil.which("ninja")):
        pytest.skip("needs nvcc and ninja")
    (temp := (project := tmp_path / "project") / "build" / "temp.linux").mkdir(parents=True)
    (header := project / "k's.cuh").write_text(SOURCE)
    (project / "k.cu").write_text(f'#include "{header.name}"')
    code = "-gencode=arch=compute_90a,code=sm_90a"
    (temp / "build.ninja").write_text(NINJA.format(project=project, code=code))
    subprocess.run(["ninja"], cwd=temp, check=True)
    subprocess.run(["nvcc", "-shared", temp / "k.o", "-o", library := project / "l.so"], check=True)
    before = {path: path.stat().st_mtime_ns for path in project.rglob("*")}

    def ptx_in(library):
        return Path(recompiling.best_ptx(str(library), "_Z5firstPf", 90)).read_text()

    assert ".target sm_90a" in ptx_in(library) and "s.cuh" in ptx_in(library)
    assert before == {path: path.stat().st_mtime_ns for path in project.rglob("*")}
    with pytest.raises(extraction.NoPtx, match="holds no PTX"):  # It is not made of that object.
        ptx_in(shutil.copy(torch._C.__file__, project / "other.so"))
    os.utime(header)
    with pytest.raises(extraction.NoPtx, match=r"k's\.cuh has changed"):
        ptx_in(library)
