"""Guidance gets through nested conditions, and "unreached" leaves out only what is out of reach."""

import pytest

from fuzzkern.campaign.target_fuzzer import TargetFuzzer
from tests.support import ROOT

NESTED = ("kernel_gather_hot_rows", "kernel_flags_from_launcher", "python_lengths_total")

HARNESS = """
import triton, triton.language as tl
import fuzzkern as fk

@triton.jit
def lanes(start, n, BLOCK: tl.constexpr):
    at = start + tl.arange(0, BLOCK)
    return at, at < n

@triton.jit
def copy(x, out, bias, n, key, mode, BLOCK: tl.constexpr):
    at, mask = lanes(tl.program_id(0) * BLOCK, n, BLOCK)
    values = tl.load(x + at, mask)  # load
    for _ in range(4):  # constant
        values += 0
    if bias is not None:  # bias
        for _ in range(n):  # dead
            values += 0
    if n > 64:  # beyond
        values += 0
    if (key * key * 7919 + n * 31) % 1000003 ^ 5 == 77:  # hash
        values += 0
    if mode == 3:  # mode
        values += 0
    first = tl.load(x).to(tl.float32)
    if first > 12345.5:
        if first + 0.0 < first * 0.5 + 6172.76:  # data
            values += 0
    tl.store(out + at, values, mask)

@fk.target(
    reference=lambda x: x + 0,
    inputs={"x": fk.tensor("N", range=(-2e4, 2e4), contiguous=True), "key": fk.number(0, 400)},
    dims={"N": (1, 64)},
    dtypes=["float32"],
)
def target(x, key):
    out, mode = x.new_empty(len(x)), 1
    LAUNCHER
    copy[(triton.cdiv(len(x), 16),)](x, out, None, len(x), key, mode, 16)
    return out
"""
RARE_MODE = "if hash((key, len(x))) % 100003 == 5:\n        mode = 3"


@pytest.mark.parametrize("name", NESTED)
def test_a_nested_fault_is_found_within_a_few_hundred_cases(fuzz, monkeypatch, name):
    failing = []

    def stop(fuzzer, turn, case, verdict, *_):
        failing.extend(violation.gate for violation in verdict.violations)
        fuzzer.is_retired |= bool(failing)

    monkeypatch.setattr(TargetFuzzer, "report", stop)
    fuzz(ROOT / "benchmarks" / "nested" / f"{name}.py", cases=600)
    assert "CMP-01" in failing


def by_comment(features):
    """Such as "load mask:none", for the lines of the kernel that have a comment."""
    states = ((source, feature.split(":", 2)[2]) for feature, source in features)
    return {f"{source.rpartition('# ')[2]} {state}" for source, state in states if "#" in source}


def listed(cli, tmp_path, launcher):
    (harness := tmp_path / "harness.py").write_text(HARNESS.replace("LAUNCHER", launcher))
    cli("run", "--target", str(harness), "--cases", "270", "--device", "cpu")
    status = cli.json("status")["targets"]["target"]
    keys = ("unreached", "out_of_reach")
    return [by_comment((row["feature"], row["source"]) for row in status[key]) for key in keys]


CONSTANT = {f"constant trips:{n}" for n in (0, 1, 2)}
DEAD = {"bias if", *(f"dead trips:{n}" for n in (0, 1, 2, "many"))}


def test_what_the_kernel_and_the_harness_rule_out_is_not_listed(cli, tmp_path):
    unreached, out_of_reach = listed(cli, tmp_path, "pass")
    assert out_of_reach == {*CONSTANT, *DEAD, "load mask:none", "beyond if", "mode if"}
    assert {"hash if"} <= unreached <= {"hash if", "data if"}
    assert "left out: " in cli("status", "--unreached")


def test_arguments_rule_out_nothing_while_the_launcher_has_a_branch_left(cli, tmp_path):
    unreached, out_of_reach = listed(cli, tmp_path, RARE_MODE)
    assert out_of_reach == CONSTANT
    assert {"mode if", "hash if"} <= unreached
