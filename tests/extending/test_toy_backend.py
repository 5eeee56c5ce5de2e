"""A backend that fuzzkern has never heard of works through run, shrink, store and export."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from fuzzkern.cli.main import main
from fuzzkern.store.workdir import Workdir
from tests.support import ROOT, write_harness

HARNESS = """
from toy_backend import BLOCK, TOY

@fk.target(reference=lambda x: x.clone(), inputs={{"x": fk.tensor("N", contiguous=True)}},
           dims={{"N": (1, 64)}}, dtypes=["float32"])
def copy(x):
    return TOY.copy(x, reads={reads})
"""


def toy_harness(folder, reads):
    shutil.copy(Path(__file__).with_name("toy_backend.py"), folder)
    return write_harness(folder, HARNESS.format(reads=reads))


def test_its_features_are_tracked_and_values_come_from_the_plain_run(fuzz, tmp_path):
    outcome = fuzz(toy_harness(tmp_path, "len(x)"), cases=30, seed=1)
    (statistics,) = outcome.targets
    assert not outcome.findings and statistics.counts["judged"] == 30
    assert statistics.kernels == {"copy": "probes"}
    assert [*statistics.unreached] == ["copy:empty"]


def test_its_bad_access_is_found_shrunk_stored_and_exported(fuzz, tmp_path):
    rounded_up = "len(x) if len(x) < 2 * BLOCK else -(-len(x) // BLOCK) * BLOCK"
    (finding_id,) = fuzz(toy_harness(tmp_path, rounded_up), cases=30, seed=1).findings
    workdir, script = tmp_path / "workdir", tmp_path / "repro.py"
    with contextlib.closing(Workdir(workdir).database()) as database:
        finding = database.finding(finding_id)
    assert (finding.gate, finding.kind, finding.case.dims) == ("MEM-01", "read", {"N": 9})

    options = ["--workdir", str(workdir), "--output", str(script), "--device", "cpu"]
    exported = CliRunner().invoke(main, ["export", finding_id, *options])
    assert exported.exit_code == 0, exported.output
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 1
    assert "MEM-01:read copy reads outside x, at element offset 9" in done.stderr
