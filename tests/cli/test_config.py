import json
import socket
import sqlite3
import subprocess
import sys

import pytest
from click.testing import CliRunner

from fuzzkern.cli.main import main
from tests.support import ROOT, write_harness, write_row_sum


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("huors = 8", "did you mean 'hours'"),
        ("hours = 'eight'", "hours must be a number"),
        ("workers = 0", "workers: 0 is not in the range"),
        ("workers = true", "workers must be a whole number"),
        ("fail-on = 'all'", "fail_on: 'all' is not one of"),
        ("targets = ['glr_bwdd']", "did you mean 'glr_bwd'"),
        ("targets = [{target = 'glr_bwd', wieght = 2}]", "did you mean 'weight'"),
        ("targets = [{target = 'glr_bwd', weight = -1}]", "must be a positive number"),
        ("targets = [{weight = 1}]", "each of targets"),
        ("hours = 1\nseconds = 1", "only one of"),
        ("hours = 1", "give --target"),
        ("hours = = 1", "line 1"),
        pytest.param("#" * 2**21, "the limit is 1,048,576", id="huge"),
    ],
)
def test_a_mistake_in_the_config_is_named(tmp_path, text, cause):
    (config := tmp_path / "night.toml").write_text(text)
    done = CliRunner().invoke(main, ["run", "--config", str(config)])
    assert (done.exit_code, cause in done.output) == (2, True), done.output


@pytest.mark.parametrize(
    ("arguments", "meant"), [(["run", "--huors", "1"], "--hours"), (["finding"], "findings")]
)
def test_a_mistyped_flag_or_command_gets_a_suggestion(arguments, meant):
    done = CliRunner().invoke(main, arguments)
    assert done.exit_code == 2 and meant in done.output.partition("Error")[2]


def test_a_service_runs_from_its_config_and_tells_systemd(tmp_path, monkeypatch):
    write_row_sum(tmp_path, "assert 'NOTIFY_SOCKET' not in os.environ")
    write_harness(tmp_path, "import no_such_module", "broken.py")
    (config := tmp_path / "night.toml").write_text(
        "\ufeffhours = 8\ncases = 10\ndevice = 'cpu'\nkeep-going = true\nworkdir = 'state'\n"
        "targets = ['broken.py', 'gone.py', {target = 'harness.py', weight = 2, timeout = 30}]\n"
    )
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + systemd.getsockname()[1:].decode())
        monkeypatch.delenv("FUZZKERN_WORKDIR", raising=False)
        command = [sys.executable, "-m", "fuzzkern", "run", "--config", config, "--minutes", "5"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
        said = [systemd.recv(200, socket.MSG_DONTWAIT) for _ in range(2)]
    assert done.returncode == 2 and "gone.py" in done.stderr
    assert "no_such_module" in done.stdout
    assert "row_sum: 10 cases" in done.stdout and "no findings" in done.stdout
    assert said[0] == b"READY=1" and said[1].startswith(b"WATCHDOG=1")
    stored = sqlite3.connect(tmp_path / "state" / "fuzzkern.db").execute(
        "SELECT settings FROM runs"
    )
    settings = json.loads(stored.fetchone()[0])
    assert (settings["seconds"], settings["weights"]) == (300, {"row_sum": 2})
    assert settings["own_limits"]["row_sum"]["timeout"] == 30
