"""What SGLang's harnesses ask of it and of nvcc. The library is replaced by stand-ins."""

import os
import runpy
from types import SimpleNamespace
from unittest import mock

import torch

from tests.support import ROOT


def definitions(name, library):
    helpers = SimpleNamespace(require=lambda module: library, VALUES=(-9, 9))
    with mock.patch.dict("sys.modules", _libraries=helpers):
        return runpy.run_path(str(ROOT / "harnesses" / name))


def test_builds_with_ptx_keep_the_users_flags_and_have_their_own_cache(tmp_path):
    arch = SimpleNamespace(major=9, minor=0, suffix="a")
    library = SimpleNamespace(resolve_compile_arch=lambda: arch, cache_root=lambda: tmp_path)
    build_with_ptx = definitions("_sglang.py", library)["build_with_ptx"]
    with mock.patch.dict(os.environ, NVCC_APPEND_FLAGS="-DMINE"):
        build_with_ptx()
        build_with_ptx()
        flags = os.environ["NVCC_APPEND_FLAGS"]
        assert flags == "-DMINE -gencode=arch=compute_90a,code=compute_90a"
        assert os.environ["SGLANG_JIT_CACHE_DIR"] == str(tmp_path / "with-ptx")
        assert os.environ["SGLANG_JIT_ENABLE_LINEINFO"] == "1"


def test_the_routers_are_free_only_between_zeros_of_both_signs():
    routing = definitions("sglang_routing.py", None)
    x = torch.tensor([[-0.0, 0.0, 1, 1], [0.0, 0.0, 1, 1], [-0.0, -0.0, 1, 1]])
    _, experts = routing["stable_top_k"](x, 3)
    assert experts.tensor.tolist() == [[2, 3, 0]] * 3
    for result in (experts, *routing["gemma_routes"](x, torch.ones(4), 3)):
        assert result.mask.tolist() == [[True, True, False], [True] * 3, [True] * 3]
