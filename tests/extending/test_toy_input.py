"""An input type added in one file and one line works through run, shrink, store and export."""

import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import fuzzkern as fk
from fuzzkern.fuzzer.validation import read_case
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.size import SizeInput
from fuzzkern.model.case import Case, Layout, Recipe
from fuzzkern.runtime.call import build_call
from fuzzkern.store.workdir import Workdir
from tests.support import ROOT, case_of, write_harness

TOY = Path(__file__).with_name("toy_input.py")
Permutation = runpy.run_path(str(TOY))["Permutation"]  # This process is the supervisor.
REGISTRATION = "import toy_input"
"""For a type that fuzzkern ships, this goes in inputs/__init__.py, which every process runs."""
HARNESS = f"""
{REGISTRATION}

@fk.target(reference=lambda x, order: x[order], dims={{"N": (1, 64)}}, dtypes=["float32"],
           inputs={{"x": fk.tensor("N"), "order": toy_input.Permutation("N")}})
def gather(x, order):
    return x[order.argsort()]  # The inverse, which is the same unless a cycle is longer than 2.
"""
COMMAND = f"""
import sys
{REGISTRATION}
from fuzzkern.cli.main import main
main(sys.argv[1:], standalone_mode=False)
assert "torch" not in sys.modules
"""


def python(*arguments, folder):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=folder)


def declare(**inputs):
    return fk.target(reference=lambda **_: 0, inputs=inputs, dims={"N": (1, 8)})(lambda **_: 0)


def test_a_toy_input_is_run_shrunk_stored_shown_and_exported(fuzz, tmp_path, monkeypatch):
    shutil.copy(TOY, tmp_path)
    fuzz(write_harness(tmp_path, HARNESS), cases=30, seed=2)

    (finding,) = Workdir(tmp_path / "workdir").database().findings()
    assert finding.minimised and finding.cause.aspects == ("permutation",)
    assert finding.case.dims == {"N": 3} != finding.original.dims
    assert len(finding.case.extras["order"]) == 2 < len(finding.original.extras["order"])

    def command(*arguments):
        done = python("-c", COMMAND, *arguments, "--workdir", "workdir", folder=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    order = Permutation("N").order(finding.case.extras["order"], finding.case.dims)
    assert order in ([1, 2, 0], [2, 0, 1])
    assert f"order in the order {order}" in command("show", finding.id)

    command("export", finding.id, "-o", "repro.py", "--device", "cpu")
    assert f"order = torch.tensor({order}" in (tmp_path / "repro.py").read_text()
    replayed = python("repro.py", folder=tmp_path)
    assert replayed.returncode == 1 and "AssertionError" in replayed.stderr
    assert finding.violation.message in replayed.stderr


def test_a_stored_recipe_is_checked_by_its_type():
    domain, given = declare(order=Permutation("N")).domain, {"dims": {}, "dtype": "float32"}
    case, _ = read_case(given | {"extras": {"order": [[0, 1]]}}, domain)
    assert case.extras == {"order": ((0, 1),)}
    with pytest.raises(ValueError, match=r"does not allow order=\(\(0,\),\)"):
        read_case(given | {"extras": {"order": [[0]]}}, domain)
    with pytest.raises(ValueError, match="declares no input 'other'"):
        read_case(given | {"extras": {"other": 1}}, domain)


def test_extras_survive_json_and_are_left_out_when_empty():
    case = Case({"N": 1}, "float32", extras={"xs": (Recipe(), Recipe(Layout(offset=1)), None, 2)})
    assert Case.loads(case.dumps()) == read_case(case.to_json())[0] == case
    assert "extras" not in Case({"N": 1}, "float32").to_json()


@dataclass(frozen=True)
class Twice(SizeInput):
    needs: tuple[str, ...] = ()

    def build(self, recipe, context):
        return 2 * context.built[self.needs[0]]


def test_an_input_is_built_after_those_that_it_needs():
    target = declare(c=Twice("N", ("b",)), b=Twice("N", ("a",)), a=SizeInput("N"))
    call = build_call(target, case_of(target, {"N": 3}), "cpu")
    assert list(call.arguments.items()) == [("c", 12), ("b", 6), ("a", 3)]
    with pytest.raises(fk.HarnessError, match="need each other: a -> b -> a"):
        declare(a=Twice("N", ("b",)), b=Twice("N", ("a",)))
    with pytest.raises(fk.HarnessError, match="'a' needs an unknown input 'z'"):
        declare(a=Twice("N", ("z",)))


def test_a_tag_names_one_registered_type():
    described = declare(order=Permutation("N")).domain.to_json()
    described["inputs"]["order"]["tag"] = "unheard of"
    with pytest.raises(fk.HarnessError, match="unknown input type 'unheard of'"):
        Domain.from_json(described)
    with pytest.raises(fk.HarnessError, match="two input types have the tag 'tensor'"):
        type("Other", (SizeInput,), {"tag": "tensor"})
