"""Each function of a harness gets the inputs that it names, and may return any pytree."""

import collections
import dataclasses

import pytest
import torch

import fuzzkern as fk
from fuzzkern.model import places
from fuzzkern.runtime.reach import reach
from tests.support import broken, case_of, verdict_on

Pair = collections.namedtuple("Pair", "doubled total")


@dataclasses.dataclass(frozen=True)
class Record:
    doubled: torch.Tensor
    rest: object


def declare(kernel, reference, inputs=None, **options):
    inputs = inputs or {"x": fk.tensor("N", range=(-9, 9))}
    options = {"dims": {"N": (1, 8)}, "name": "k"} | options
    return fk.target(reference=reference, inputs=inputs, **options)(kernel)


def test_each_function_gets_the_inputs_that_it_names(device):
    def kernel(x, offset=0, factor=None, /, *, size, block=977):
        assert (size, block) == (len(x), 977)
        return x * factor + offset

    inputs = {"x": fk.tensor("N"), "factor": fk.choice(2), "size": fk.derived(lambda N: N)}
    target = declare(kernel, lambda factor, x, other=1: x * factor * other, inputs, grad=["x"])
    verdict = verdict_on(target, device=device)
    assert (verdict.outcome, verdict.violations, verdict.gradients) == ("judged", (), ("x",))
    assert target(torch.ones(1), 1, 2, size=1) == 3
    assert 977 in reach(target.kernel).numbers


def test_a_function_that_takes_every_input_is_not_wrapped():
    kernel, reference = (lambda **inputs: inputs["x"] * 2), (lambda x: x * 2)
    target = declare(kernel, reference)
    assert target.kernel is kernel and target.reference is reference


def test_an_input_that_nothing_uses_is_a_mistake():
    inputs = {"x": fk.tensor("N"), "spare": fk.choice(1, 2)}
    with pytest.raises(fk.HarnessError, match="nothing uses the input 'spare'"):
        declare(lambda x: x, lambda x: x, inputs)
    declare(lambda x, n: x, lambda x: x, inputs | {"n": fk.derived(lambda spare: spare)})
    declare(lambda x: x, lambda x: x, inputs, ensures=lambda out, spare: True)


def test_places_of_a_pytree():
    tree = (1, {"b": [2, None], "a": Record(3, Pair(4, 5))})
    assert list(places.leaves(tree)) == [
        "output 0",
        "output 1['a'].doubled",
        "output 1['a'].rest[0]",
        "output 1['a'].rest[1]",
        "output 1['b'][0]",
        "output 1['b'][1]",
    ]
    assert places.mapped(str, tree) == ("1", {"b": ["2", "None"], "a": Record("3", ("4", "5"))})


def tree(x, scale=2, shift=0.0):
    mean = x.double().mean().item() + shift
    return {"y": Record(x * scale, [None, x.flip(0)]), "count": len(x), "mean": mean, "ok": True}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_leaf_of_a_pytree_is_judged(dtype, device):
    def found(kernel):
        target = declare(kernel, lambda x: tree(x), grad=["x"])
        verdict = verdict_on(target, case_of(target, dtype=dtype), device)
        assert verdict.outcome == "judged"
        return [(v.gate, v.place) for v in verdict.violations]

    assert found(lambda x: dict(reversed(tree(x).items()))) == []
    wrong = [("CMP-01", "output['y'].doubled"), ("CMP-02", "gradient of x")]
    assert found(lambda x: tree(x, scale=3)) == wrong
    assert found(lambda x: tree(x, shift=0.5)) == [("CMP-01", "output['mean']")]
    assert found(lambda x: tree(x) | {"count": 7}) == [("CMP-01", "output['count']")]
    assert found(lambda x: tree(x) | {"count": 8.25}) == [("PRC-01", "output['count']")]
    assert found(lambda x: tree(x) | {"ok": x.new_ones(())}) == [("RES-01", "output['ok']")]


@pytest.mark.parametrize(
    ("kernel", "gates"),
    [
        (lambda x: [x * 2, x.sum()], []),
        (lambda x: (x * 2, x.sum()), []),
        (lambda x: {"doubled": x * 2, "total": x.sum()}, ["CMP-03:count"]),
        (lambda x: (x * 2, (x.sum(),)), ["CMP-03:count"]),
        (lambda x: (x * 2, None), ["CMP-03:count"]),
        (lambda x: x * 2, ["CMP-03:count"]),
        (lambda x: (x * 2, x.sum().item()), ["RES-01:type"]),
    ],
)
def test_another_structure_is_a_finding_but_another_sequence_is_not(kernel, gates, device):
    assert broken(declare(kernel, lambda x: Pair(x * 2, x.sum())), device=device) == gates


def test_a_leaf_that_cannot_be_compared_is_a_mistake():
    with pytest.raises(fk.HarnessError, match="output 1 is of type str"):
        broken(declare(lambda x: (x, "a"), lambda x: (x, "a")))
