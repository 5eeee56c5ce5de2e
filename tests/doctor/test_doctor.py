"""Every check passes on a sound box, and fails, with advice, when its subject is really broken."""

import os
import shutil
import sqlite3
import sys
import tomllib
from types import SimpleNamespace

import pytest

from fuzzkern.doctor import devices as checkup_devices
from fuzzkern.doctor import host as checkup
from fuzzkern.harness.sources import Source
from fuzzkern.store.workdir import Workdir
from tests.support import ROOT, write_harness


def failed(check, status="fail"):
    assert (check.status, bool(check.advice)) == (status, True), check
    return f"{check.detail} -> {check.advice}"


def test_the_command_passes_here_and_makes_no_workdir(cli, device):
    result = cli.json("doctor", "--device", device)
    assert result["passed"] and not os.path.exists(cli.workdir)
    statuses = {c["name"].split()[-1]: c["status"] for c in result["checks"]}
    assert [statuses[name] for name in ("atheris", "hooks", "launch", "probes")] == ["ok"] * 4


def test_a_device_that_is_not_there_fails_the_command(cli):
    said = cli("doctor", "--device", "cuda:99", code=2)
    assert "FAIL" in said and "CUDA devices" in said and "->" in said


@pytest.mark.parametrize(
    ("name", "version", "status", "advice"),
    [("torch", "2.9.1+cpu", "fail", "'torch>=2.10'"), ("triton", "3.10.0", "warn", "triton==3.9")],
)
def test_versions(tmp_path, monkeypatch, name, version, status, advice):
    (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert advice in failed(checkup.versions(), status)


def test_the_oldest_versions_are_those_that_pip_asks_for():
    asked = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {"{}>={}.{}".format(name, *version) for name, version in checkup.OLDEST.items()} <= set(
        asked
    )


def test_an_atheris_that_instruments_nothing(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import atheris; atheris.patch_code = lambda code, _: code"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    assert "no longer reports branches" in failed(checkup.atheris())


def test_a_missing_or_broken_compiler_matters_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    assert "python3-dev" in failed(checkup.compiler(needed=True))
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install gcc" in failed(checkup.compiler(needed=False), "warn")


def test_folders_that_cannot_be_used(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    assert "--workdir" in failed(checkup.workdir(file / "below"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(file))
    assert "TRITON_CACHE_DIR" in failed(checkup.cache())
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    assert "noexec" in failed(checkup.cache())
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4")]
    mounts += [SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype="nfs4")]
    monkeypatch.setattr(checkup.psutil, "disk_partitions", lambda all: mounts)
    assert "local disk" in failed(checkup.workdir(tmp_path), "warn")


@pytest.mark.parametrize(("free", "status"), [(2**20, "fail"), (2**31, "warn")])
def test_a_full_disk(tmp_path, monkeypatch, free, status):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    assert "free some space" in failed(checkup.disk(tmp_path), status)


def test_databases(tmp_path):
    (folder := tmp_path / "a #?%20").mkdir()
    Workdir(folder).database(create=True).close()
    sound = (file := folder / "fuzzkern.db").read_bytes()
    assert "intact" in checkup.database(file).detail
    for version, advice in ((99, "upgrade fuzzkern"), (0, "not fuzzkern's")):
        connection = sqlite3.connect(file)
        connection.execute(f"PRAGMA user_version = {version}")
        connection.close()
        assert advice in failed(checkup.database(file))
    for damaged in (b"text" * 100, sound[:4096] + b"\xff" * 4096 + sound[8192:]):
        file.write_bytes(damaged)
        assert ".recover" in failed(checkup.database(file))
        assert file.read_bytes() == damaged


@pytest.mark.parametrize(
    ("sabotage", "failing"),
    [
        ("launch.Bounds = lambda *_: None", ["cpu hooks", "cpu probes"]),
        ("checkup.double.reference = lambda x: 3 * x", ["cpu launch"]),
        ("launch._run_programs = lambda *_: os.abort()", ["cpu hooks", "cpu launch", "cpu probes"]),
        ("torch.Tensor.flip = lambda self, _: self + 1", ["cpu health"]),
        ("os.abort()", ["cpu"]),
    ],
)
def test_broken_instrumentation(zygote, tmp_path, monkeypatch, sabotage, failing):
    text = "from fuzzkern.backends.triton.interpreter import launch\n"
    text += "from fuzzkern.doctor import harness as checkup\n"
    harness = write_harness(tmp_path, f"{text}double = checkup.double\n{sabotage}")
    monkeypatch.setattr(checkup_devices, "_HARNESS", Source(str(harness)))
    checks = checkup_devices.check_device(zygote, "cpu")
    assert [check.name for check in checks if check.status != "ok" and failed(check)] == failing


def test_a_driver_without_a_gpu_is_no_quiet_night_on_the_cpu(zygote, monkeypatch):
    monkeypatch.setattr(checkup_devices, "_DRIVER", ROOT / "README.md")
    checks = checkup_devices.check_device(zygote, "auto")
    assert "sees no GPU" in failed(checks[0])
