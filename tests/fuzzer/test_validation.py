import copy
import json
import random

import pytest

import fuzzkern as fk
from fuzzkern.fuzzer import mutate, seeds
from fuzzkern.fuzzer.nominal import completed
from fuzzkern.fuzzer.validation import read_case
from fuzzkern.harness.sources import Source
from fuzzkern.model.case import Case
from fuzzkern.runtime.call import build_call
from fuzzkern.store.corpus_files import read_corpus


@fk.target(
    reference=lambda x, at, cuts, n: x * n,
    inputs={
        "x": fk.tensor("M N"),
        "at": fk.indices("M", below="N"),
        "cuts": fk.offsets("M"),
        "n": fk.number(1, 4),
    },
    dims={"M": (1, 8), "N": (1, 8)},
    grad=["x"],
)
def scale(x, at, cuts, n):
    return x * n


MARKS = [{"value": "2.0", "box": [[0, 1], None]}]
LAYOUT = {"order": [1], "pad": [1], "step": [2], "broadcast": [], "far": None, "offset": 1}
VALUES = {"pattern": "ramp", "scale": 2.0, "shift": 1.0, "axis": 1, "tied": [0], "bits": 8}
FULL = {
    "format": 1,
    "dims": {"M": 2, "N": 3},
    "dtype": "float32",
    "tensors": {
        "x": {"layout": LAYOUT, "values": VALUES | {"marks": MARKS}},
        "at": {"values": {"marks": [{"value": "1.0"}]}},
    },
    "scalars": {"n": 2},
    "cuts": {"cuts": [1]},
    "grad": ["x"],
    "upstream": [{}],
    "same": {},
    "config": 1,
    "seed": 7,
    "history": [{"case": {"dims": {"M": 1}, "dtype": "float32"}, "times": 2}],
}
ODD = ["1", "x", "nan", 1.5, -1, 10**30, float("inf"), True, None, [], ["1"], [[1]], {}, {"a": 1}]


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def edited(path, value):
    at = data = copy.deepcopy(FULL)
    for key in path[:-1]:
        at = at[key]
    at[path[-1]] = value
    return data


def test_whatever_is_put_in_a_field_is_refused_or_gives_a_case_that_can_be_built():
    built = 0
    for path in places(FULL):
        for value in ODD:
            try:
                case, _ = read_case(edited(path, value), scale.domain)
            except ValueError:
                continue
            assert Case.loads(case.dumps()) == case
            build_call(scale, completed(case, scale.domain), "cpu")
            built += 1
    assert 20 < built < 200


def test_every_case_that_the_search_draws_is_read_as_it_was_written():
    at = mutate.Context(scale.domain, random.Random(0))
    case = mutate.fresh(at)
    for number in range(1000):
        case = mutate.mutate(case, at) if number % 10 else mutate.fresh(at)
        read, ignored = read_case(json.loads(case.dumps()), scale.domain)
        assert (read.dumps(), ignored) == (case.dumps(), [])


@pytest.mark.parametrize(
    ("path", "value", "said"),
    [
        (("tensors", "x", "values", "axis"), "1", 'x.values.axis must be a whole number, not "1"'),
        (("dtype",), "fp32", "declares no dtype 'fp32'"),
        (("dims",), {"Q": 1}, "declares no dim 'Q'"),
        (("dims", "M"), 2.5, "dims.M must be a whole number"),
        (("dims", "M"), 9, "does not allow the dims"),
        (("scalars", "n"), 1.5, "does not allow n=1.5"),
        (("tensor",), {}, "did you mean 'tensors'?"),
    ],
)
def test_a_bad_corpus_file_is_named_with_its_cause(tmp_path, path, value, said):
    (tmp_path / "mine.json").write_text(json.dumps(edited(path, value)))
    _, (complaint,) = read_corpus(tmp_path, scale.domain)
    assert "mine.json" in complaint and said in complaint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_file_saved_on_windows_gives_the_same_case(tmp_path, encoding):
    text = json.dumps(edited(("dims",), {"M": 2.0, "N": "3"}), indent=1).replace("\n", "\r\n")
    (tmp_path / "MINE.JSON").write_bytes(text.encode(encoding))
    assert read_corpus(tmp_path, scale.domain) == ([Case.from_json(FULL)], [])


def test_a_bad_seed_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(seeds, "shipped", lambda _: tmp_path)
    text = json.dumps([edited(("config",), "first"), FULL])
    (tmp_path / "demo_softmax.json").write_text(text, "utf-8-sig")
    said = []
    assert seeds.seed_cases(Source("demo_softmax"), None, said.append) == [Case.from_json(FULL)]
    assert "seed 1 of" in said[0] and "demo_softmax.json" in said[0]
