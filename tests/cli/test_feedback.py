"""What a person sees at the terminal while a command starts, or takes long."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from fuzzkern.cli.main import main
from fuzzkern.report import bars
from tests.report.nights import two_nights
from tests.support import ROOT

INTERRUPT_AT_IMPORT = """
import os, signal, sys
def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
from fuzzkern.cli.main import main
main()
"""


@pytest.mark.parametrize("module", ["click", "fuzzkern.harness.target", "jinja2"])
def test_ctrl_c_during_an_import_is_a_quiet_exit(tmp_path, module):
    command = [sys.executable, "-c", INTERRUPT_AT_IMPORT.format(module=module), "report"]
    done = subprocess.run([*command, "--workdir", tmp_path], capture_output=True, cwd=ROOT)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_merge_shows_its_progress_on_standard_error(tmp_path, monkeypatch, is_terminal):
    monkeypatch.setattr(bars, "_QUIET_SECONDS", 0.0)
    monkeypatch.setattr(bars, "_FEWEST_ITEMS", 1)
    monkeypatch.setattr(bars, "_LINE_EVERY_SECONDS", 0.0)
    monkeypatch.setenv("TERM", "xterm" if is_terminal else "dumb")
    monkeypatch.setenv("FORCE_COLOR", "1")
    arguments = ["merge", str(two_nights(tmp_path / "one")), "--workdir", str(tmp_path / "all")]
    result = CliRunner().invoke(main, arguments)
    assert "merging findings" in result.stderr and "/7" in result.stderr
    assert result.stdout == f"{tmp_path / 'one'}: 2 runs, 7 findings\n"
