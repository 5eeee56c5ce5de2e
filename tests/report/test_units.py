"""The units in systemd/."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys

import pytest

from fuzzkern.cli.main import main
from tests.support import ROOT

UNITS = ROOT / "systemd"
SERVICES = sorted(path.name for path in UNITS.glob("*.service"))


def settings(unit, key):
    return re.findall(f"^{key}=(.*)", (UNITS / unit).read_text(), re.MULTILINE)


def commands(unit, key):
    """The arguments of those that are fuzzkern's, as installed from this checkout."""
    lines = (line.partition("env fuzzkern ")[2] for line in settings(unit, key))
    lines = (line.replace("/etc/fuzzkern", shlex.quote(str(UNITS))) for line in lines if line)
    return [shlex.split(line) for line in lines]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_has_no_complaint(tmp_path):
    def complaints(*units):
        done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
        ours = [line for line in done.stderr.splitlines() if "fuzzkern" in line]
        return ours or done.returncode

    assert not complaints(*UNITS.glob("*.service"), *UNITS.glob("*.timer"))
    (mistyped := tmp_path / "fuzzkern.service").write_text("[Service]\nExecStart=true\nWatchdog=1")
    assert complaints(mistyped)


@pytest.mark.parametrize("unit", SERVICES)
def test_each_command_parses_and_nothing_hides_the_gpu(unit):
    assert settings(unit, "Type") == ["notify"] and settings(unit, "WatchdogSec")
    assert settings(unit, "SuccessExitStatus") == ["1 143"]
    for key in ("PrivateDevices", "Device.*", "ProtectClock", "MemoryDenyWriteExecute"):
        assert not settings(unit, key)
    lines = commands(unit, r"Exec\w+")
    assert len(lines) >= 2
    for name, *arguments in lines:
        main.commands[name].make_context(name, arguments)


def test_a_night_is_ready_feeds_the_watchdog_stops_and_leaves_a_report(tmp_path):
    """Stands in for systemd, with the unit's own commands and folders, and a quicker target."""
    unit = "fuzzkern-nightly.service"
    given = dict(line.split("=", 1) for line in settings(unit, "Environment"))
    folders = {
        key: re.sub("%[SC]", str(tmp_path), value) for key, value in given.items() if "%" in value
    }
    environment = {key: value for key, value in os.environ.items() if "CACHE" not in key} | folders
    environment |= {"NOTIFY_SOCKET": str(tmp_path / "n"), "WATCHDOG_USEC": "1000000"}
    (start,), (stop,) = commands(unit, "ExecStart"), commands(unit, "ExecStopPost")
    fuzzkern = [sys.executable, "-m", "fuzzkern"]
    start = [*fuzzkern, *start, "--target", "demo_softmax", "--device", "cpu"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(environment["NOTIFY_SOCKET"])
        manager.settimeout(120)
        with subprocess.Popen(start, env=environment, cwd=ROOT) as run:
            try:
                heard = b""
                while b"READY=1" not in heard or heard.count(b"WATCHDOG=1") < 3:
                    heard += manager.recv(4096)
            finally:
                manager.close()
                run.terminate()
    assert run.returncode in (0, 1, 3)
    subprocess.run([*fuzzkern, *stop], env=environment, cwd=ROOT, check=True)
    assert "demo_softmax" in (tmp_path / "fuzzkern/campaign/report.html").read_text()
