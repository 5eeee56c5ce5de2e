"""Lists of inputs: their items agree across lists, and every gate sees each of them."""

import json
import random
import runpy

import pytest
import torch

import fuzzkern as fk
from fuzzkern.crossarch.saved_call import pack, unpack
from fuzzkern.executors.saved_call import SavedCall, call_of
from fuzzkern.fuzzer import mutate, simplify
from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.fuzzer.validation import read_case
from fuzzkern.harness.domain import Domain
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.script import input_statements
from fuzzkern.store.workdir import Workdir
from tests.support import case_of, verdict_on, write_harness


def step(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.sub_(grad * grad)
    return [param * 1 for param in params]


def declare(kernel=step, reference=step, extra=(), **options):
    items = fk.list_of(fk.tensor("R N", contiguous=True), length="L", ragged="N")
    inputs = {"params": items, "grads": items, **dict(extra)}
    dims = {"L": (0, 5), "R": (1, 3), "N": (1, 40)}
    options = {"inplace": ["params"], "name": "t", **options}
    return fk.target(reference=reference, inputs=inputs, dims=dims, **options)(kernel)


def test_lists_agree_and_stay_valid_under_mutation_and_shrinking():
    extra = {
        "rates": fk.list_of(fk.choice(0.5, torch.float16), length=(0, 3)),
        "maybe": fk.list_of(fk.indices("N", below="R", optional=True), length="L", ragged="N"),
    }
    target = declare(lambda **_: 0, extra=extra, where=lambda N: N % 4 == 0)
    domain, at = target.domain, mutate.Context(target.domain, random.Random(0))
    remote = Domain.from_json(json.loads(json.dumps(domain.to_json())))
    cases = [mutate.mutate(mutate.fresh(at), at) for _ in range(60)]
    for offer in (simplify.settings, simplify.others_reduced):
        cases += [simpler for case in cases[:3] for simpler in offer(case, remote)]
    shapes, lengths, found = set(), set(), set()
    for case in cases:
        assert read_case(json.loads(case.dumps()), remote)[0] == case
        given = build_call(target, case, "cpu").arguments
        sizes = [x.values.shape[1] for x in given["params"]]
        assert len(sizes) == case.dims["L"] and all(0 < n <= case.dims["N"] for n in sizes)
        assert sizes == [x.values.shape[1] for x in given["grads"]] and not any(
            n % 4 for n in sizes
        )
        assert all(x is None or len(x.values) == n for x, n in zip(given["maybe"], sizes))  # noqa: B905
        assert all(x.strides == (n, 1) for x, n in zip(given["params"], sizes, strict=True))
        shapes.add(len(set(sizes)))
        lengths.add(len(given["rates"]))
        for aspect, names in aspects(case, remote).items():
            for name in set(names) & set(domain.inputs):
                assert name in remote.inputs[name].describe(name, case.extras[name], aspect, case)
                found.add(aspect)
    assert max(shapes) >= 3 and lengths == {0, 1, 2, 3}
    assert found >= {"ragged", "list length", "absent item", "offset", "values", "scalar"}


def skips_last(params, grads):
    return [*step(params[:-1], grads[:-1]), params[-1] - grads[-1] ** 2]


def spoils_grad(params, grads):
    result = step(params, grads)
    grads[1].detach().zero_()
    return result


def overruns(params, grads):
    params[2].as_strided((1,), (1,), params[2].numel()).zero_()
    return step(params, grads)


def detaches(params, grads):
    return step(params, [grads[0], grads[1].detach(), grads[2]])


@pytest.mark.parametrize(
    ("kernel", "grad", "wanted"),
    [
        (step, ("params", "grads"), None),
        (skips_last, (), ("CMP-01", "updated params[2]")),
        (spoils_grad, (), ("MEM-03", "grads[1]")),
        (overruns, (), ("MEM-01", "params[2]")),
        (detaches, ("params", "grads"), ("CMP-02", "gradient of grads[1]")),
    ],
)
def test_a_fault_in_one_item_names_it(kernel, grad, wanted, device):
    target = declare(kernel, grad=grad)
    verdict = verdict_on(target, case_of(target, {"L": 3}), device)
    assert [(v.gate, v.place) for v in verdict.violations] == [wanted] * bool(wanted)
    assert verdict.outcome == "judged" and verdict.gradients == grad


def test_a_script_and_another_process_get_the_same_lists(device):
    extra = {"kinds": fk.list_of(fk.choice(torch.float16), length=2)}
    target = declare(lambda **_: 0, extra=extra, grad=["grads"])
    case, scope = case_of(target, {"L": 2, "R": 1, "N": 3}, dtype="bfloat16"), {"torch": torch}
    exec(input_statements(target, case, device), scope)
    sent = unpack(json.loads(json.dumps(pack(SavedCall(scope["inputs"])))))
    again, first = call_of(target, sent, device), build_call(target, case, device)
    assert (again.grad, again.dtype) == (("grads[0]", "grads[1]"), "bfloat16")
    assert again.arguments["kinds"] == [torch.float16] * 2
    pairs = zip(again.operands(), first.operands(), strict=True)
    assert all(a == b and torch.equal(x.values, y.values) for (a, x), (b, y) in pairs)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: fk.list_of("N"), "needs an input"),
        (lambda: fk.list_of(fk.tensor("N"), (3, 2)), "length needs"),
        (lambda: fk.list_of(fk.tensor("N"), (1, 10**6)), "at most 1,024"),
        (lambda: fk.list_of(fk.tensor("N"), ragged="M"), "unknown dim of the item 'M'"),
        (lambda: fk.list_of(fk.tensor("N"), "N", ragged="N"), "cannot be ragged"),
        (lambda: fk.list_of(fk.list_of(fk.tensor("N"))), "cannot be a list"),
        (lambda: declare(extra={"x": fk.list_of(fk.tensor("N"), "J")}), "'x' uses unknown dim"),
    ],
)
def test_a_declaration_that_cannot_hold_is_refused(mistake, words):
    with pytest.raises(fk.HarnessError, match=words):
        mistake()


@pytest.mark.parametrize(
    "recipe", [1, [None, [], []], [2, [{}], []], [None, [1], []], [None, [{}], [1]]]
)
def test_a_stored_list_is_checked(recipe):
    with pytest.raises(ValueError, match="params"):
        read_case({"dims": {}, "dtype": "float32", "extras": {"params": recipe}}, declare().domain)


HARNESS = """
items = fk.list_of(fk.tensor("N", range=(1, 2), contiguous=True), length=(1, 6), ragged="N")

@fk.target(reference=lambda xs: torch.stack([x.sum() for x in xs]), inputs={"xs": items},
           dims={"N": (1, 200)}, dtypes=["float32"])
def sums(xs):
    return torch.stack([x[: len(xs[0])].sum() for x in xs])
"""


def test_a_list_shrinks_to_the_items_that_matter_and_is_exported(fuzz, cli, tmp_path):
    fuzz(write_harness(tmp_path, HARNESS), workdir="work dir", cases=12, seed=1)
    (finding,) = Workdir(tmp_path / "work dir").database().findings()
    assert set(finding.cause.aspects) == {"list length", "ragged"}
    cli("export", finding.id, "-o", tmp_path / "repro.py", "--device", "cpu")
    script = (tmp_path / "repro.py").read_text()
    assert "inputs = {'xs': [xs_0, xs_1]}" in script and finding.case.dims == {"N": 2}
    with pytest.raises(AssertionError, match="CMP-01"):
        runpy.run_path(str(tmp_path / "repro.py"))
