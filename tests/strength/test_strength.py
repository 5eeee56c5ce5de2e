"""`fuzzkern strength`, from planting a fault to the report."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fuzzkern.harness.sources import resolve
from fuzzkern.strength.results import SURVIVED, Budget, Plan
from fuzzkern.strength.supervisor import Supervisor, first_cases
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.settings import Limits
from tests.support import ROOT

KERNELS = Path(__file__).with_name("kernels.py")
MARKS = {
    number: line.rpartition("# ")[2]
    for number, line in enumerate(KERNELS.read_text().splitlines(), start=1)
}


def measure(zygote, name, *wanted, cases=8, timeout=10.0):
    """The trials of the wanted mutants, each named by the mark on its line and its fault."""
    (target,) = describe_all(zygote, resolve(f"{KERNELS}:{name}"))
    plan = Plan(
        wants=lambda _, mutant: (MARKS[mutant.edit.line], mutant.fault) in wanted,
        baseline=Budget(cases=2 * cases),
        each=Budget(cases=cases),
        limits=Limits(timeout),
    )
    (strength,) = Supervisor(
        [target], [zygote], plan, {name: first_cases(target, None, print)}
    ).run()
    assert not strength.errors
    trials = {(MARKS[mutant.edit.line], mutant.fault): trial for mutant, trial in strength.trials}
    return [trials[each] for each in wanted]


def test_the_report_gives_each_survivor_and_changes_nothing(cli):
    before = KERNELS.read_bytes(), KERNELS.stat().st_mtime
    command = (
        "strength",
        "--target",
        f"{KERNELS}:row_sum",
        "--cases",
        6,
        "--baseline",
        3,
        "--seed",
        3,
    )
    document = cli.json(*command)
    (found,) = document["targets"]
    outcomes = {(MARKS[m["line"]], m["fault"], m["before"]): m for m in found["mutants"]}
    for killed in (
        ("load", "mask dropped", "columns < N"),
        ("load", "off by one", "columns < N"),
        ("load", "padding changed", "0.0"),
        ("loop", "loop cut short", "N"),
        ("sum", "stride swapped", "x_stride"),
        ("store", "stride swapped", "y_stride"),
        ("row", "index narrowed", "tl.program_id(0).to(tl.int64)"),
    ):
        assert outcomes[killed]["outcome"] == "killed", killed
    dropped = outcomes["load", "mask dropped", "columns < N"]
    assert (dropped["file"], dropped["function"]) == (str(KERNELS), "tile")
    assert dropped["gate"] == "MEM-01:read" and dropped["case"]["dims"]["N"] % 32
    assert "tl.load(row_ptr + columns, True, 0.0)" in dropped["changed_source"]
    narrowed = [m for key, m in outcomes.items() if key[1] == "accumulator narrowed"]
    assert [m["outcome"] for m in narrowed] == ["killed"]
    assert outcomes["store", "stride dropped", "y_stride"]["outcome"] == "same"
    assert outcomes["doubled", "factor dropped", "2"]["outcome"] == "unreached"
    assert found["killed"] + found["survived"] == found["possible"] == len(found["mutants"])

    text = cli(*command, "--fail-under", 100, code=1)
    assert f"row_sum: killed {found['killed']} of {found['possible']} mutants" in text
    unreached, same = text.split("lines that no case ran")[1].split("the same results")
    line = outcomes["doubled", "factor dropped", "2"]["line"]
    assert f"kernels.py:{line}  total = total * 2" in unreached
    assert "factor dropped: 2 -> 1" in unreached
    assert "stride dropped: y_stride -> 1" in same and "mask dropped" not in text
    assert (KERNELS.read_bytes(), KERNELS.stat().st_mtime) == before
    assert not Path(cli.workdir).exists()


def test_a_seed_repeats_and_a_cap_picks_different_faults(cli):
    command = "strength", "--target", f"{KERNELS}:row_sum", "--cases", 2, "--seed", 1
    first, second = (cli.json(*command, "--mutants", 5)["targets"][0]["mutants"] for _ in range(2))
    assert [m | {"seconds": 0} for m in first] == [m | {"seconds": 0} for m in second]
    assert len(first) == len({m["fault"] for m in first}) == 5


def test_a_narrow_harness_lets_a_dropped_mask_survive(zygote):
    (trial,) = measure(zygote, "whole_tiles", ("load", "mask dropped"))
    assert (trial.outcome, trial.cases) == ("same", 8)


def test_a_survivor_whose_results_differ_is_told_apart(zygote):
    (trial,) = measure(zygote, "loose", ("sum", "accumulator narrowed"), cases=3)
    assert trial.outcome == "differed" and "output 0 differs by" in trial.detail


def test_a_failure_of_the_unchanged_kernel_kills_nothing(zygote):
    wanted = ("load", "padding changed"), ("store", "stride dropped"), ("store", "store dropped")
    padding, harmless, dropped = measure(zygote, "wrong_when_ragged", *wanted)
    assert harmless.outcome == "same"
    assert dropped.outcome == "killed" and json.loads(dropped.case)["dims"]["N"] % 16 == 0
    # Padding shows only in a partial tile, and the kernel is wrong for all but a half tile.
    assert padding.outcome != "killed" or json.loads(padding.case)["dims"]["N"] % 32 == 16


def test_results_that_vary_from_call_to_call_neither_kill_a_mutant_nor_shield_it(zygote):
    wanted = ("store", "stride dropped"), ("load", "padding changed")
    harmless, padding = measure(zygote, "unsteady", *wanted, cases=4)
    assert (harmless.outcome in SURVIVED, harmless.cases) == (True, 4)
    assert (padding.outcome, padding.gate) == ("killed", "CMP-01:value")


def test_a_mutant_that_does_not_compile_is_set_aside(zygote):
    (trial,) = measure(zygote, "half_exp", ("upcast", "upcast dropped"), cases=2)
    assert trial.outcome == "uncompilable" and "fp16" in trial.detail


def test_a_mutant_that_never_ends_is_killed_on_a_cpu(zygote):
    (trial,) = measure(zygote, "countdown", ("countdown", "sign flipped"), cases=2, timeout=1.0)
    assert (trial.outcome, trial.gate) == ("killed", "RUN-02:hang")


def test_a_target_without_triton_is_an_error(cli):
    text = cli("strength", "--target", f"{KERNELS}:no_triton", "--cases", 2, code=2)
    assert "error: no_triton: it has no Triton kernel" in text


def test_a_kernel_that_passes_no_case_is_not_tested(cli):
    text = cli("strength", "--target", f"{KERNELS}:always_wrong", "--cases", 1, code=3)
    assert "NOT TESTED: none of 6 cases passed: its unchanged kernel breaks CMP-01:value" in text


def test_compiled_mutants_stay_out_of_the_cache_and_never_run_without_probes(tmp_path):
    search = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, Path(__file__).with_name("compiled.py"), tmp_path / "scratch"]
    seen = json.loads(
        subprocess.check_output(command, env=os.environ | variables | {"PYTHONPATH": search})
    )
    assert seen["usual"] == seen["restored"] == [1.0, 2.0, 3.0, 4.0]
    assert seen["mutant"] == seen["again"] == [-1.0, 0.0, 1.0, 2.0]
    assert seen["seconds_again"] == 0
    assert seen["cache_after"] == seen["cache_before"] and seen["scratch"]
    assert seen["pointers"] == {"x_ptr": "float", "y_ptr": "float"}
    assert seen["stray"] == "write"
    assert "has no probes" in seen["refusal"]


@pytest.mark.gpu
def test_mutants_are_killed_on_a_gpu(cli):
    command = "strength", "--target", f"{KERNELS}:row_sum", "--target", f"{KERNELS}:countdown"
    summed, counted = cli.json(*command, "--seconds", 1, "--seed", 0, code=3)["targets"]
    outcomes = {(MARKS[m["line"]], m["fault"]): m["outcome"] for m in summed["mutants"]}
    for killed in (("load", "mask dropped"), ("sum", "accumulator narrowed")):
        assert outcomes[killed] == "killed"
    assert outcomes["store", "stride dropped"] == "same"
    assert counted["hazardous"] and "use --device cpu" in counted["problem"]
