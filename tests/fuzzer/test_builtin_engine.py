"""A host without atheris installs, fuzzes, and is told what it loses."""

import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from fuzzkern.doctor import host as checkup
from tests.support import ROOT, write_row_sum

MAZE = """
import os, random
from fuzzkern.fuzzer.builtin_engine import BuiltinEngine

def maze(data):
    return data[0] == 7 and data[1] == 3 and data[2] == 9 and data[3] == 12 and data[4] == 1

engine, rng, tried = BuiltinEngine([maze]), random.Random(0), []

def test(data):
    tried.append(data)
    if maze(data) or len(tried) == 5000:
        print(len(tried), flush=True)
        os._exit(0)
    engine.report(engine.branches())

def mutate(first, second):
    child = bytearray(first or bytes(5))
    child[rng.randrange(5)] = rng.randrange(16)
    return bytes(child)

engine.run(1, 5, test, mutate)
"""


@pytest.fixture
def without_atheris(tmp_path, monkeypatch):
    (folder := tmp_path / "blocked").mkdir()
    (folder / "sitecustomize.py").write_text("import sys; sys.modules['atheris'] = None")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), *sys.path]))


@pytest.mark.parametrize(
    ("machine", "python", "wanted"),
    [("x86_64", "3.11", True), ("x86_64", "3.14", True), ("aarch64", "3.12", False)],
)
def test_atheris_is_required_only_where_it_has_a_wheel(machine, python, wanted):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (atheris,) = (found for found in map(Requirement, listed) if found.name == "atheris")
    host = {"platform_machine": machine, "python_version": python}
    assert atheris.marker.evaluate(host) == wanted


def test_branches_on_one_line_lead_to_one_input_in_a_million():
    done = subprocess.run([sys.executable, "-c", MAZE], cwd=ROOT, capture_output=True, text=True)
    assert int(done.stdout) < 5000, done.stderr


def test_doctor_warns_and_does_not_fail(without_atheris):
    check = checkup.atheris()
    assert check.status == "warn" and "built-in engine" in check.detail


def test_a_run_finds_a_nested_bug_and_says_once_what_is_lost(without_atheris, cli, tmp_path):
    body = """
        if M == 37:
            if N == 1337:
                y = y + 1
    """
    harness = write_row_sum(tmp_path, body)
    options = ("--cases", 3000, "--seed", 1, "--workers", 1, "--max-findings", 1)
    said = cli("run", "--target", harness, "--device", "cpu", *options, code=1)
    assert said.count("atheris does not import") == 1
    assert "M=37 N=1337" in said
