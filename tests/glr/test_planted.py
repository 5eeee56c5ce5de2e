"""The benchmark's faults have to follow the kernels as those change."""

import ast
import shutil

import pytest

from benchmarks.glr_faults import FAULTS
from tests.support import ROOT


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_still_applies(fault, tmp_path):
    sound, copy = (root / "fuzzkern" / "glr" / fault.file for root in (ROOT, tmp_path))
    copy.parent.mkdir(parents=True)
    shutil.copy(sound, copy)
    fault.plant(tmp_path)
    assert ast.dump(ast.parse(copy.read_text())) != ast.dump(ast.parse(sound.read_text()))
    assert (ROOT / "harnesses" / f"{fault.target}.py").is_file()
