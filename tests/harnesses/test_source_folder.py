"""Loading a library's definitions from its source folder, and the targets that need one."""

import importlib.util
import os
import runpy
import sys
import textwrap

import pytest

import fuzzkern as fk
from benchmarks.library_targets import MOST_LINES, NAMES, declaration_lines
from fuzzkern.harness.loading import load
from fuzzkern.harness.sources import Source
from tests.support import ROOT

SourceFolder = runpy.run_path(str(ROOT / "harnesses/_source_folder.py"))["SourceFolder"]
LIBRARY = {
    "heavy/__init__.py": "raise ImportError('the compiled extension is missing')",
    "heavy/sizes.py": """
        import not_installed
        TILE = 16
        if TILE < 32:
            TILE = 32
    """,
    "heavy/ops/scale.py": """
        import math
        import heavy.platform as platform
        from heavy.sizes import TILE, not_installed

        def tiles(n):
            from ..sizes import TILE as again
            return math.ceil(n / TILE), again, platform.name()

        def needs_more():
            return not_installed.run()

        class Layer(not_installed.Module):
            @staticmethod
            def native(n):
                return n * TILE

        def test_scale(values):
            not_installed.run()
            for at in range(len(values)):
                values[at] *= TILE
            assert False
    """,
}


@pytest.fixture
def folder(tmp_path):
    for name, text in LIBRARY.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    return SourceFolder(tmp_path, ["heavy"])


def test_only_what_a_definition_needs_is_run(folder):
    folder.replace("heavy.platform", name=lambda: "cuda")
    tiles = folder.load("heavy.ops.scale", "tiles")
    assert tiles(33) == (2, 32, "cuda")
    assert tiles.__code__.co_filename == str(folder.root / "heavy/ops/scale.py")
    assert tiles.__code__.co_firstlineno == 6
    assert "heavy" not in sys.modules


def test_a_method_and_some_lines_of_a_test(folder):
    assert folder.method("heavy.ops.scale", "Layer", "native")(2) == 64
    folder.lines("heavy.ops.scale", 20, 21, "values")(values := [1, 2])
    assert values == [32, 64]
    with pytest.raises(ImportError, match="lines 20 to 20 are not statements"):
        folder.lines("heavy.ops.scale", 20, 20, "values")


@pytest.mark.parametrize(
    ("module", "name", "message"),
    [
        ("heavy.ops.scale", "gone", "scale.py does not define gone"),
        ("heavy.ops.gone", "tiles", "gone.py is missing"),
        ("heavy.ops.scale", "needs_more", "No module named 'not_installed'"),
    ],
)
def test_what_is_missing_is_named(folder, module, name, message):
    with pytest.raises(ImportError, match=message):
        folder.load(module, name)


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (None, "needs vLLM 0.36.0: .* set FUZZKERN_VLLM_SOURCE to the folder$"),
        ("", "has no vllm/_version.py"),
        ("0.35.0", "needs vLLM 0.36.0: .* has 0.35.0"),
        ("0.36.0", "activation.py is missing"),
    ],
)
def test_a_vllm_target_says_what_is_wrong_with_the_folder(version, message, tmp_path, monkeypatch):
    monkeypatch.delenv("FUZZKERN_VLLM_SOURCE", raising=False)
    monkeypatch.delitem(sys.modules, "_vllm", raising=False)
    if version is not None:
        monkeypatch.setenv("FUZZKERN_VLLM_SOURCE", str(tmp_path))
    if version:
        (tmp_path / "vllm").mkdir()
        (tmp_path / "vllm/_version.py").write_text(f"__version__ = version = {version!r}")
    with pytest.raises(fk.HarnessError, match=message):
        load(Source("vllm_fused_moe"))
    sys.modules.pop("_vllm", None)


@pytest.mark.parametrize("name", NAMES)
def test_a_declaration_is_short(name):
    assert declaration_lines(name)[0] <= MOST_LINES


@pytest.mark.parametrize("name", NAMES)
def test_the_library_agrees_with_its_reference_on_a_first_case(name, fuzz):
    if name.startswith("vllm_") and not os.environ.get("FUZZKERN_VLLM_SOURCE"):
        pytest.skip("needs vLLM's source in FUZZKERN_VLLM_SOURCE")
    if name.startswith("fla_") and importlib.util.find_spec("fla") is None:
        pytest.skip("needs flash-linear-attention: pip install 'fuzzkern[fla-core]'")
    progress = fuzz(name, cases=1, guided=False)
    assert (progress.targets[0].counts["judged"], progress.findings) == (1, {})
