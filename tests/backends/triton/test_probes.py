"""Probes in compiled kernels, on a GPU or else on a simulator of their IR."""

import functools
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from fuzzkern.model.formulas import FIRST, LAST, SECOND

HERE = Path(__file__).parent
scenarios = runpy.run_path(str(HERE / "scenarios.py"), run_name="scenarios")
CORRECT, STRAY = scenarios["CORRECT"], scenarios["STRAY"]


def in_subprocess(script, *arguments, interpret):
    search = os.pathsep.join([str(HERE.parents[2]), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": search}
    command = [sys.executable, HERE / script, *arguments]
    return json.loads(subprocess.check_output(command, env=environment, timeout=900))


@functools.cache
def interpreted():
    if os.environ.get("TRITON_INTERPRET") == "1":
        return scenarios["interpreted"]()
    return in_subprocess("scenarios.py", "interpreted", interpret=True)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("simulated", marks=pytest.mark.interpreter),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def seen(request):
    if request.param == "cuda":
        return scenarios["compiled"]("cuda")
    return in_subprocess("scenarios.py", "simulated", interpret=False)


def from_inside(features):
    return {feature for feature in features if feature.split(":")[1].isdigit()}


@pytest.mark.parametrize("name", CORRECT | STRAY)
def test_features_are_the_interpreters(seen, name):
    probed, expected = seen["probed"][name], interpreted()[name]
    assert set(probed["feedback"].values()) == {"probes"}
    assert set(expected["feedback"].values()) == {"interpreter"}
    assert probed["features"] == expected["features"]
    assert probed["launches"] == expected["launches"]
    assert from_inside(probed["features"]) <= set(probed["possible"])


@pytest.mark.parametrize("name", CORRECT)
def test_operands_are_the_interpreters(seen, name):
    assert seen["probed"][name]["operands"] == interpreted()[name]["operands"]
    assert not seen["plain"][name]["operands"]


@pytest.mark.parametrize("name", scenarios["TOGETHER"])
def test_traces_that_are_read_together_stay_apart(seen, name):
    assert json.dumps(seen["together"][name]) == json.dumps(seen["probed"][name])


def test_the_first_second_and_last_programs_note_their_operands(seen):
    operands = seen["probed"]["ordinary"]["operands"]
    rows = [operands[f"soft_sum {turn}"] for turn in (FIRST, SECOND, LAST)]
    compared = [[value for op, _, value in row if op == "operand"][:2] for row in rows]
    assert compared == [["3", "11"], ["7", "11"], ["11", "11"]]


@pytest.mark.parametrize("name", ["ordinary", "overflow", "underflow", "cancellation", "tie"])
def test_intermediate_values_are_classed(seen, name):
    assert seen["probed"][name]["classes"] == [name] * (name != "ordinary")


@pytest.mark.parametrize("name", [*CORRECT, "table"])
def test_probes_change_no_value_and_raise_no_alarm(seen, name):
    probed, plain = seen["probed"][name], seen["plain"][name]
    assert set(probed["feedback"].values()) == {"probes"}
    assert probed["values"] == plain["values"]
    assert probed["bad"] is None


@pytest.mark.parametrize("name", CORRECT)
def test_a_plain_launch_has_the_features_of_its_specialisation(seen, name):
    plain, everything = seen["plain"][name], set(interpreted()[name]["features"])
    assert set(plain["features"]) == everything - from_inside(everything)
    assert set(plain["feedback"].values()) == {"launch only: not probed"}


@pytest.mark.parametrize("name", STRAY)
def test_a_stray_access_is_named_and_suppressed(seen, name):
    probed, expected = seen["probed"][name], interpreted()[name]
    assert expected["bad"] is not None
    assert probed["bad"] == expected["bad"]
    assert probed["guards intact"]


def test_a_suppressed_load_reads_no_lane(seen):
    read = seen["probed"]["wide over-read"]
    assert (read["bad"]["access"], read["bad"]["offset"]) == ("read", 11)
    assert read["values"]["out"] == [*range(1, 9), 1, 1, 1, 1, 1]


def test_an_offset_that_leads_to_another_tensor_is_no_finding(seen):
    assert seen["probed"]["next tensor"]["bad"] is None


def test_a_kernel_that_takes_no_probes_runs_plain(seen):
    probed = seen["probed"]["not inlined"]
    assert probed["feedback"]["not_inlined"].startswith("launch only: ")
    assert "cannot inline" in probed["feedback"]["not_inlined"]
    assert probed["values"] == {"out": [0, 0.5, 1]}


@pytest.mark.parametrize(
    ("name", "outcomes"),
    [
        ("plain", [["launch only: not probed", spent] for spent in (True, True, False)]),
        ("probed", [["probes", spent] for spent in (True, True, False)]),
        ("broken", ["CompileTimeAssertionFailure"] * 3),
    ],
)
def test_compiling_can_be_left_to_another_process(seen, name, outcomes):
    key, again, *rest = seen["elsewhere"][name]
    assert key == again
    assert len(key) == 64
    assert rest == outcomes


def test_probes_that_are_too_slow_to_compile_are_given_up_for_good(seen):
    assert seen["slow"] == ["launch only: its probes take over 1 s to compile"] * 2


def test_a_fault_with_probes_is_told_from_the_kernels_and_they_are_given_up(seen):
    assert seen["lost"] == [
        ["fill", True, "probes"],
        ["fill", False, "launch only: with probes it faulted the device"],
    ]


def test_one_instrumented_kernel_serves_every_alignment_and_a_checkout_that_has_moved(seen):
    assert seen["shared"] == {"binaries": [2, 3, 3], "blamed": ["first", "first", "second"]}


def test_large_blocks_get_more_warps_unless_that_could_change_what_the_kernel_does(seen):
    assert seen["warps"] == {"large": 8, "a product": 4} | dict.fromkeys(
        ["small", "atomic", "indices", "two products", "a split product"], 2
    )


def test_possible_features_include_those_of_called_functions():
    reached = {f for name in CORRECT for f in interpreted()[name]["features"]}
    missed = set(interpreted()["branchy 0"]["possible"]) - reached
    first = scenarios["branchy"].fn.__code__.co_firstlineno
    assert {f"branchy:{first + 10}:trips:{n}" for n in (0, 1, "many")} <= missed
    assert any(feature.startswith("clipped:") for feature in interpreted()["branchy 0"]["possible"])


@pytest.mark.interpreter
def test_the_projects_own_kernels_all_take_probes(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    feedback = in_subprocess("corpus.py", interpret=False)
    assert len(feedback["glr"]) == 6
    refused = {name: kinds for name, kinds in feedback.items() if {*kinds.values()} != {"probes"}}
    assert not refused
