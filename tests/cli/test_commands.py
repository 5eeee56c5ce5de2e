import shutil
import subprocess
import sys

import pytest

import fuzzkern as fk
from fuzzkern.cli.main import main
from fuzzkern.model.gates import GATES
from tests.support import ROOT, write_harness, write_row_sum
from tests.warm_cli import reusing

CPU = ("--device", "cpu")


def run_script(path):
    return subprocess.run([sys.executable, path], capture_output=True, text=True, cwd=path.parent)


def test_from_a_finding_to_its_mend(cli, tmp_path):
    harness = write_row_sum(tmp_path, "if N > 1024: y = x[:, :1024].float().sum(-1)")
    cli("run", "--target", harness, "--cases", 150, "--seed", 1, *CPU, code=1)
    (finding,) = cli.json("findings")
    assert (finding["gate"], finding["dims"]) == ("CMP-03", {"M": 1, "N": 1025})
    assert "expected 1025, got 1024" in cli("show", finding["id"])
    for typed, count in (("row_sum", 1), (harness, 1), (f"{harness}:row_sum", 1), ("other", 0)):
        assert len(cli.json("findings", "--target", typed)) == count
    status = cli.json("status")["targets"]["row_sum"]
    assert status["cases"] == sum(status[k] for k in ("judged", "invalid", "undecidable")) == 150
    assert "N > 1024" in cli("minimize", finding["id"], *CPU)
    cli("export", finding["id"], "-o", script := tmp_path / "repro.py", *CPU)
    assert "torch.full((1, 1025), 1.0" in script.read_text()
    assert "expected 1025, got 1024" in run_script(script).stderr
    cli("repro", finding["id"], *CPU, code=1)

    write_row_sum(tmp_path, "assert N < 1000")
    assert "now breaks RUN-01" in cli("repro", finding["id"], *CPU, code=3)
    write_row_sum(tmp_path)
    assert run_script(script).stdout == "passed\n"
    shutil.move(harness, moved := tmp_path / "moved.py")
    assert "--target" in cli("repro", finding["id"], "--bisect", code=125)
    cli("repro", finding["id"], "--target", moved, *CPU)


def test_hostile_text_stays_text_and_an_exit_fails_the_script(cli, tmp_path):
    name = 'a"""\nimport os; os.system("touch pwned") # \x1b[2J coding: x'
    harness = write_row_sum(tmp_path, "if M == 2: os._exit(0)", f"name={name!r}")
    printed = cli("run", "--target", harness, "--max-findings", 1, *CPU, code=1)
    (finding,) = cli.json("findings")
    assert finding["target"] == name
    assert "\x1b" not in printed + cli("show", finding["id"]) + cli("status") + cli("findings")
    cli("export", finding["id"], "-o", script := tmp_path / "repro.py", *CPU)
    assert "crashed, exited or hung" in run_script(script).stderr
    assert not (tmp_path / "pwned").exists()


def test_a_target_that_refuses_everything_is_not_tested(cli, tmp_path):
    harness = write_row_sum(tmp_path, "raise ValueError('no')", "rejects=ValueError")
    assert "NOT TESTED" in cli("run", "--target", harness, "--cases", 20, *CPU, code=3)
    gates = cli.json("verify", "--target", harness, "--cases", 0, *CPU, code=3)["targets"][
        "row_sum"
    ]
    assert {result["status"] for result in gates["gates"].values()} == {
        "not tested",
        "not applicable",
    }


def test_a_run_needs_no_memfd_create(tmp_path, fuzz, monkeypatch):
    """Conda's Python has none."""
    monkeypatch.delattr("os.memfd_create", raising=False)
    harness = write_row_sum(tmp_path, "if N == 1: os._exit(0)")
    (finding,) = fuzz(harness, cases=60).findings.values()
    assert (finding.kind, finding.case.dims["N"]) == ("exit", 1)


def test_verify_from_python(zygote, tmp_path):
    harness = write_row_sum(tmp_path, "y = y.nan_to_num(0, float('inf'), -float('inf'))")
    with reusing(zygote):
        result = fk.verify(harness, device="cpu", cases=50)
    statuses = {gate: r.status for gate, r in result.gates.items() if r.status != "pass"}
    inapplicable = dict.fromkeys(["CMP-02", "RES-02", "OPS-01", "PRP-01"], "not applicable")
    assert statuses == {"EXC-01": "fail"} | inapplicable
    assert not result.passed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("run", "--target", "missing.py"), "no such harness file"),
        (("run", "--target", "glr_bwd", "--device", "tpu"), "unknown device"),
        (("run", "--target", "glr_bwd", "--device", "cuda:99"), "CUDA devices"),
        (("run", "--target", "glr_bwd", "--hours", 1, "--seconds", 1), "only one of"),
        (("run", "--target", "glr_bwd", "--seconds", "nan"), "--seconds"),
        (("show", "nothing"), "no finding 'nothing'"),
    ],
)
def test_wrong_usage_exits_with_2(cli, arguments, cause):
    assert cause in cli(*arguments, code=2)


def test_a_broken_harness_exits_with_2(cli, tmp_path):
    harness = write_harness(tmp_path, "import no_such_module")
    assert "harness.py:3: ModuleNotFoundError" in cli("run", "--target", harness, *CPU, code=2)


@pytest.mark.parametrize("arguments", [["--help"], ["findings"], ["status"]])
def test_looking_does_not_import_torch(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "fuzzkern", "--workdir", tmp_path]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "fuzzkern.cli.main" in imported
    assert not imported & {"torch", "triton", "atheris"}


def test_every_command_option_and_gate_is_documented():
    commands = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    gates = (ROOT / "docs" / "gates.md").read_text()
    for name, command in main.commands.items():
        assert f"`{name}" in commands
        options = (flag for param in command.params for flag in param.opts if flag.startswith("--"))
        assert not [flag for flag in options if flag not in commands]
    for gate, spec in GATES.items():
        (row,) = (line for line in gates.splitlines() if line.startswith(f"| {gate} "))
        assert all(f"`{kind}`" in row for kind in spec.kinds)
