"""What release 046040d wrote, and what was written against it, still works.

The files in release_046040d/ are never edited. They were made in /srv/kernels, by `run --seed 1
--cases 60 --workers 1` on harness.py and demo_softmax, by `export`, and by `audit`. cases.jsonl has
each case of that run, a checksum of its inputs, and its verdict.
"""

import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch

from fuzzkern.harness.loading import load
from fuzzkern.harness.sources import resolve
from fuzzkern.model.case import Case
from fuzzkern.runtime.call import build_call
from tests.support import ROOT, Cli, verdict_on

RELEASE = Path(__file__).parent / "release_046040d"
FINDINGS = json.loads((RELEASE / "findings.json").read_text())
RECORDED = [json.loads(line) for line in (RELEASE / "cases.jsonl").read_text().splitlines()]


@pytest.fixture
def old(tmp_path):
    return Cli(str(shutil.copytree(RELEASE / "workdir", tmp_path / "workdir")))


def within(old, new):
    """Whether the new JSON has every key of the old, with the same values."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    return old == new


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def test_the_workdir_reads_as_it_did(old):
    for then, now in zip(FINDINGS, old.json("findings"), strict=True):
        assert within(then, now)
    assert within(json.loads((RELEASE / "status.json").read_text()), old.json("status"))


def test_a_run_goes_on_from_the_workdir_and_knows_its_findings(old):
    targets = ("--target", RELEASE / "harness.py", "--target", "demo_softmax")
    said = old("run", *targets, "--device", "cpu", "--cases", 15, "--seed", 2, code=1)
    assert "skipped" not in said
    now = {finding["id"]: finding["status"] for finding in old.json("findings")}
    assert now == dict.fromkeys((finding["id"] for finding in FINDINGS), "open")


@pytest.mark.interpreter
def test_stored_cases_give_the_same_inputs_and_verdicts():
    sources = [*resolve(str(RELEASE / "harness.py")), *resolve("demo_softmax")]
    targets = {target.name: target for source in sources for target in load(source)}
    for row in RECORDED:
        target, case, checksum = targets[row["target"]], Case.from_json(row["case"]), 0
        for _, operand in build_call(target, case, "cpu").operands():
            content = operand.values.contiguous().clone().flatten().view(torch.uint8).numpy()
            layout = str((operand.strides, operand.offset)).encode()
            checksum = zlib.crc32(content.tobytes() + layout, checksum)
        assert checksum == row["inputs_crc"], row
    for row in RECORDED[::3]:
        verdict = verdict_on(targets[row["target"]], Case.from_json(row["case"]))
        broken = sorted({f"{v.gate}:{v.kind}" for v in verdict.violations})
        assert (verdict.outcome, broken) == (row["outcome"], row["violations"]), row


def test_the_exported_script_still_fails():
    done = python(RELEASE / "exported.py")
    assert done.returncode == 1 and "AssertionError: CMP-01:value" in done.stderr


def test_the_audit_harness_still_finds_its_bug(fuzz, tmp_path):
    harness = tmp_path / "harness.py"
    text = (RELEASE / "audited" / "harness.py").read_text()
    harness.write_text(text.replace("/srv/kernels", str(RELEASE)))
    findings = fuzz(harness, cases=1, seed=1).findings.values()
    assert [finding.kind for finding in findings] == ["value"]


def test_a_program_that_uses_every_published_name_runs(tmp_path):
    done = python(RELEASE / "program.py", tmp_path)
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr
