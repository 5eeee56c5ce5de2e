"""A gate that is added in one file and one line works through run, shrink, store and export."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from fuzzkern.model.gates import GATES, MAX_GATES, Gate, register
from fuzzkern.store.workdir import Workdir
from tests.support import ROOT, write_harness

TOY = Path(__file__).with_name("toy_gate.py")
REGISTRATION = "import toy_gate"
"""For a gate of fuzzkern's own, this line goes in model/__init__.py, which every process runs."""
HARNESS = f"""
{REGISTRATION}

@fk.target(reference=lambda x: x * 0, inputs={{"x": fk.tensor("N")}}, dims={{"N": (1, 64)}})
def times_zero(x):
    return (x * 0).abs() if len(x) > 4 else x * 0
"""
COMMAND = """
from fuzzkern.cli.main import main
main(sys.argv[1:], standalone_mode=False)
"""
SHOW = COMMAND + 'assert "torch" not in sys.modules'


@pytest.fixture(autouse=True)
def restored_catalogue():
    with mock.patch.dict(GATES):
        yield


def python(folder, code, *arguments):
    """Runs code in a new process that has registered the toy."""
    program = f"import sys; sys.path.append({str(folder)!r})\n{REGISTRATION}\n{code}"
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def test_a_toy_gate_is_run_shrunk_stored_and_exported(fuzz, cli, tmp_path):
    runpy.run_path(shutil.copy(TOY, tmp_path))
    fuzz(write_harness(tmp_path, HARNESS), Path(cli.workdir).name, cases=40, seed=1)

    database = Workdir(Path(cli.workdir)).database()
    (finding,) = database.findings()
    assert (finding.gate, finding.kind, finding.family) == ("SGN-01", "zero", "signed zero")
    assert finding.tolerance_free and finding.minimised
    assert finding.case.dims == {"N": 5}
    counts = database.statistics()["times_zero"].counts
    assert 0 < counts["SGN-01"] == counts["CMP-01"] < counts["RUN-01"]

    shown = python(tmp_path, SHOW, "show", finding.id, "--workdir", cli.workdir)
    assert shown.returncode == 0, shown.stderr
    assert "SGN-01: zeros keep their sign" in shown.stdout

    script = tmp_path / "repro.py"
    options = ("-o", script, "--device", "cpu", "--workdir", cli.workdir)
    exported = python(tmp_path, COMMAND, "export", finding.id, *options)
    assert exported.returncode == 0, exported.stderr
    replayed = python(tmp_path, f"import runpy; runpy.run_path({str(script)!r})")
    assert replayed.returncode == 1
    assert "output 0 has a zero of the wrong sign" in replayed.stderr


def test_a_gate_needs_a_new_id_and_a_free_counter():
    gate = Gate("anything", {})
    with pytest.raises(ValueError, match="already"):
        register("CMP-01", gate)
    for number in range(len(GATES), MAX_GATES):
        register(f"TOY-{number}", gate)
    with pytest.raises(ValueError, match="no room"):
        register("TOY-00", gate)
