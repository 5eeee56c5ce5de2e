import contextlib
import json
from dataclasses import replace

import pytest

from fuzzkern.campaign.evidence import gather
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.sources import resolve
from fuzzkern.model.executor import ExecRequest, verdict_of
from fuzzkern.model.finding import Finding
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.settings import Limits
from tests.support import ROOT, write_harness

DOUBLE = """
@fk.target(reference=lambda x: 2 * x, inputs={{"x": fk.tensor("M N")}},
           dims={{"M": (1, 200), "N": (1, 400)}})
def double(x):
    y = 2 * x
    {fault}
    return y
"""


@pytest.fixture
def failing(zygote, tmp_path):
    """A executor, and the finding that one case gives."""
    with contextlib.ExitStack() as stack:

        def make(fault="", dims=(("M", 2), ("N", 4)), harness=None, first=()):
            harness = harness or write_harness(tmp_path, DOUBLE.format(fault=fault))
            (target,) = describe_all(zygote, resolve(str(harness)))
            executor = WorkerExecutor(target, Limits(timeout=1), None)
            stack.callback(executor.close)
            case = nominal_case(target.domain).with_dims(dict(dims))
            v = verdict_of(executor, ExecRequest(case)).violations[0]
            first = case.with_dims(dict(first))
            return executor, Finding("0", "", "", v.gate, v.kind, v, case, first, 1, (1, 1))

        yield make


def test_the_map_shows_which_elements_are_wrong_and_how(failing):
    fault = "y[0, 1] += 100; y[1, 3] = torch.nan; y[-1, 0] *= 1 + 2e-5"
    evidence = gather(*failing(fault))
    (drawn,) = evidence["maps"]
    assert drawn["rows"][0] == ".5.."
    assert drawn["rows"][1] in ("1..n", "2..n")
    assert (drawn["wrong"], drawn["shape"], drawn["measure"]) == (3, [2, 4], "budget")
    assert [each["index"] for each in drawn["samples"]] == [[1, 3], [0, 1], [1, 0]]
    assert f"    {fault}" in evidence["code"][0]["lines"]
    assert "inputs = {'x': x}" in evidence["statements"]
    json.dumps(evidence, allow_nan=False)


def test_one_wrong_element_survives_the_reduction_of_the_first_case(failing):
    evidence = gather(*failing("y[-1, -1] += 100", first={"M": 101, "N": 257}))
    wide = evidence["maps"][1]
    assert (wide["cell"], wide["wrong"]) == ([5, 5], 1)
    assert "".join(wide["rows"]) == "." * (21 * 52 - 1) + "5"
    assert len(json.dumps(evidence)) < 4000


@pytest.mark.parametrize(
    ("fault", "measure", "rows"),
    [
        ("y = torch.empty_like(x); y[:, :3] = 2 * x[:, :3]", "repeat", ["...3", "...3"]),
        ("x[1] = 7", "overwritten", ["....", "3333"]),
    ],
)
def test_maps_of_gates_without_a_budget(failing, fault, measure, rows):
    (drawn,) = gather(*failing(fault))["maps"]
    assert (drawn["measure"], drawn["rows"]) == (measure, rows)


@pytest.mark.parametrize("fault", ["raise KeyError", "os.abort()", "while True: pass"])
def test_a_kernel_that_gives_no_result_has_its_line_and_its_inputs(failing, fault):
    evidence = gather(*failing(fault))
    (code,) = evidence["code"]
    assert code["lines"][code["marked"] - code["first"]].strip() == fault
    assert evidence["statements"] and not evidence["maps"]


def test_a_wrong_value_shows_the_triton_kernel_that_ran(failing):
    evidence = gather(*failing(harness=ROOT / "harnesses/demo_softmax.py", dims={"M": 1, "N": 3}))
    assert [each["name"] for each in evidence["code"]] == ["softmax_kernel"]
    assert any("The mistake" in line for line in evidence["code"][0]["lines"])


def test_trouble_while_gathering_is_a_note(failing, tmp_path):
    executor, finding = failing("y += 1")
    for fault, said in (("os.abort()", "SIGABRT"), ("", "did not fail again"), ("(", "Syntax")):
        write_harness(tmp_path, DOUBLE.format(fault=fault))
        executor.close()
        assert said in gather(executor, finding)["note"]
    write_harness(tmp_path, DOUBLE.format(fault=""))
    outside = replace(finding, case=finding.case.with_dims({"M": 999}))
    assert "harness had changed" in gather(executor, outside)["note"]
    executor.deadline = lambda: 0
    assert gather(executor, finding) == {}
