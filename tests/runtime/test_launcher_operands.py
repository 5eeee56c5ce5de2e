"""A launcher that notes its operands does what it did before."""

import gc
import importlib.util
import weakref

import pytest
import torch

from fuzzkern.fuzzer.builtin_engine import nested_code
from fuzzkern.model.formulas import FIRST
from fuzzkern.model.trace import Trace
from fuzzkern.runtime import backend, torch_compile
from fuzzkern.runtime.launcher_operands import note_operands
from fuzzkern.runtime.reach import reach

LAUNCHER = '''
TILE = 12

class Base:
    def size(self, x):
        return len(x)

class Plan(Base):
    __spare = 2

    def size(self, x):
        """Has a private name, and a closure over its class."""
        return super().size(x) + self.__spare

def launch(x, calls):
    def noisy(value):
        calls.append(value)
        return value

    n = Plan().size(x)
    if n % TILE == 7 and noisy(1) < noisy(0) < noisy(2):
        return None
    if x.shape == (3,) or (x + 1).sum() > 100:
        return x + 1
    return [noisy(v) for v in range(n) if v in (1, 3)]
'''


@pytest.fixture(autouse=True)
def nothing_is_left_for_dynamo(monkeypatch):
    monkeypatch.setattr(torch_compile._state, "originals", {})


def loaded(path):
    spec = importlib.util.spec_from_file_location("launcher_under_test", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def module(tmp_path):
    (tmp_path / "launcher.py").write_text(LAUNCHER)
    return loaded(tmp_path / "launcher.py")


def traced(function, *args, probed=True):
    with backend.tracing(trace := Trace(probed=probed)):
        return function(*args), trace


def operands(trace, name):
    ((row, noted),) = (pair for pair in trace.operands.items() if pair[0].formulas.name == name)
    values = zip(row.formulas.nodes, row.formulas.evaluate(noted, FIRST), strict=True)
    return [value for node, value in values if node.op in ("operand", "item")]


def test_operands_are_noted_and_evaluated_once_in_their_order(module):
    note_operands([module.launch, module.Plan.size])
    result, trace = traced(module.launch, torch.ones(5), calls := [])
    assert (result, calls) == ([1, 3], [1, 0, 1, 3])
    assert operands(trace, "launch")[:6] == [7, 1, 0, None, 5, 10]
    assert "Plan.size" in {row.formulas.name for row in trace.operands}
    assert module.Plan.size.__doc__.startswith("Has a private name")


def test_only_a_probed_run_notes_anything(module):
    note_operands(reach(module.launch).functions)
    assert not traced(module.launch, torch.ones(5), [], probed=False)[1].operands
    assert module.launch(torch.ones(5), []) == [1, 3]


def test_no_tensor_is_kept_alive(module):
    note_operands([module.launch])
    x = torch.ones(3)
    result, trace = traced(module.launch, x, [])
    watched = weakref.ref(x), weakref.ref(result)
    del x, result
    gc.collect()
    assert trace.operands and [each() for each in watched] == [None, None]


def test_a_function_whose_file_has_changed_is_left_alone(module, tmp_path):
    (tmp_path / "launcher.py").write_text(LAUNCHER.replace("== 7", "== 8"))
    code = module.launch.__code__
    note_operands([module.launch])
    assert module.launch.__code__ is code


@pytest.mark.parametrize("name", ["difflib", "fractions", "textwrap"])
def test_a_library_gives_the_same_results(name):
    use = {
        "difflib": lambda m: [
            *m.ndiff(LAUNCHER.split("\n"), LAUNCHER.replace("n", "m").split("\n"))
        ],
        "fractions": lambda m: str((m.Fraction("3.1415") ** -3 % 5).limit_denominator(999)),
        "textwrap": lambda m: (m.wrap(LAUNCHER, 23, max_lines=9), m.dedent("  a\n   b\n")),
    }[name]
    library = loaded(importlib.util.find_spec(name).origin)
    expected, file = use(library), library.__file__
    classes = (kind for kind in vars(library).values() if isinstance(kind, type))
    members = [member for owner in (library, *classes) for member in vars(owner).values()]
    functions = [f for f in members if getattr(getattr(f, "__code__", 0), "co_filename", 0) == file]
    note_operands(functions)
    result, trace = traced(use, library)
    assert result == expected
    assert len(trace.operands) >= 4
    assert all(code.co_filename == file for f in functions for code in nested_code(f.__code__))
