"""What is inferred from a call. The reference is probed in this process, and no kernel runs."""

import pytest
import torch
import torch.nn.functional as F

from fuzzkern.infer.hosts import hosting
from fuzzkern.infer.inference import Evidence, infer
from fuzzkern.infer.observed import observe
from fuzzkern.infer.pair import pair_of
from fuzzkern.infer.survey import Survey
from fuzzkern.infer.targets import target_of
from fuzzkern.runtime.call import build_call
from tests.support import case_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def inferred(reference, *args, kernel=None, **kwargs):
    pair, evidence = pair_of(kernel or reference, reference, args, kwargs)
    with hosting(pair, 10, isolate=False) as host:
        return Survey(host, evidence, {}).inferred()


def shapes(declaration):
    return [spec.arguments[0].strip('"') for spec in declaration.inputs.values()]


def guessed(*calls):
    return infer(Evidence([observe(call, False) for call in calls]))


def zeros(*sizes):
    return [torch.zeros(size) for size in sizes]


def repeat_heads(q, k):
    return q + k.repeat_interleave(q.shape[1] // k.shape[1], 1)


@pytest.mark.parametrize(
    ("reference", "sizes", "expected"),
    [
        (lambda a, b: a @ b, [(4, 6), (6, 9)], ["M N", "N K"]),
        (lambda x, w: x * w, [(8, 8), (8,)], ["M N", "N"]),
        (lambda x: x.trace() + (x @ x), [(8, 8)], ["M M"]),
        (lambda q, k: q @ k.T, [(5, 8), (5, 8)], ["M N", "M N"]),
        (lambda x: F.glu(x), [(3, 8)], ["M 2*N"]),
        (lambda x, c: x * c.repeat(1, 2), [(3, 10), (3, 5)], ["M 2*N", "M N"]),
        (lambda x, y: x.diff() * y, [(3, 11), (3, 10)], ["M N+1", "M N"]),
        (lambda x, y: x.flatten(0, 1) + y, [(3, 5, 7), (15, 7)], ["B T D", "B*T D"]),
        (repeat_heads, [(5, 6, 7), (5, 3, 7)], ["B 2*T D", "B T D"]),
    ],
)
def test_the_reference_tells_which_sizes_are_tied(reference, sizes, expected):
    assert shapes(inferred(reference, *zeros(*sizes))) == expected


def test_a_size_that_the_kernel_has_captured_stays_fixed_but_a_tile_size_does_not():
    width, block = 8, 4

    def kernel(x):
        return x.view(-1, width).split(block)[0]

    assert shapes(inferred(lambda x: x, torch.zeros(4, 8), kernel=kernel)) == ["M 8"]


def test_a_modules_width_stays_fixed_but_not_a_batch_of_the_same_size():
    assert shapes(inferred(torch.nn.LayerNorm(8), torch.zeros(8, 8))) == ["M 8", "8", "8"]


def test_numbers_follow_the_sizes_that_they_equal():
    def reference(x, n, count, dim, BLOCK):
        return x

    found = inferred(reference, torch.zeros(2, 16), 16, 32, dim=2, BLOCK=16)
    assert {name: spec.arguments[0] for name, spec in found.inputs.items()} == {
        "x": '"M N"',
        "n": "lambda N: N",
        "count": "lambda M, N: M*N",
    }


def test_the_reference_tells_what_bounds_an_index():
    ids = torch.tensor([0, 3, 3, 1, -100])

    def reference(table, ids):
        return table[ids.clamp(min=0)]

    found = inferred(reference, torch.zeros(20, 6), ids)
    assert str(found.inputs["ids"]) == 'fk.indices("K", below="M", also=[-100])'
    assert not found.where


def test_with_no_reference_an_index_stays_below_every_size_that_might_bound_it():
    found = guessed({"table": torch.zeros(21, 7), "ids": torch.tensor([0, 3, 3])})
    assert (found.inputs["ids"].arguments[1], found.where) == ('below="N"', (("N", "M"),))


def test_a_paged_cache():
    lens = torch.tensor([3, 17, 9], dtype=torch.int32)
    table = torch.randperm(23)[:15].view(3, 5)
    table[0, 0] = 22 if 22 not in table else table[0, 0]
    call = {"cache": torch.zeros(23, 4, 2, 7), "table": table, "lens": lens, "max_len": 17}
    found = guessed(call)
    assert "unique=True" in found.inputs["table"].arguments
    assert found.inputs["table"].arguments[1] == 'below="B"'
    assert found.inputs["lens"].arguments[1:3] == ("low=1", 'high="N*T"')
    assert str(found.inputs["max_len"]) == "fk.derived(lambda lens: int(lens.max()))"


def test_offsets_are_tied_to_their_total_and_to_one_state_for_each_segment():
    cu = torch.tensor([0, 2, 9, 11])
    found = guessed({"x": torch.zeros(11, 5), "state": torch.zeros(3, 5), "cu": cu})
    assert shapes(found)[:2] == ["M N", "K N"]
    assert str(found.inputs["cu"]) == 'fk.offsets("M", segments="K", dtype="int64")'


def test_several_calls_tell_a_tie_from_a_coincidence():
    calls = [{"x": torch.zeros(m, 9), "y": torch.zeros(m + 1, 9)} for m in (9, 5)]
    assert shapes(guessed(*calls)) == ["M N", "M+1 N"]


LOWER = torch.ones(6, 6).tril().bool()
PADDING = torch.arange(6) < torch.tensor([[1], [6], [3]])


@pytest.mark.parametrize(
    ("make", "holds"),
    [
        (lambda x: x.softmax(-1), lambda x: (x.sum(-1) - 1).abs() < 1e-5),
        (lambda x: x.log_softmax(-1), lambda x: x.logsumexp(-1).abs() < 1e-5),
        (lambda x: F.normalize(x, dim=0), lambda x: (x.norm(dim=0) - 1).abs() < 1e-5),
        (lambda x: x.sigmoid(), lambda x: (x > 0) & (x < 1)),
        (F.logsigmoid, lambda x: x < 0),
        (lambda x: x + 100, lambda x: (x.mean() - 100).abs() + (x.std() - 1).abs() < 0.6),
        (lambda x: LOWER, lambda x: x == torch.ones_like(x).tril()),
        (lambda x: PADDING, lambda x: (x.int().diff() <= 0) & x[:, :1]),
        (lambda x: LOWER.log(), lambda x: x.exp() == torch.ones_like(x).tril()),
        (lambda x: x.topk(3).indices, lambda x: x.sort().values.diff() > 0),
    ],
)
def test_other_sizes_get_values_like_the_examples(make, holds):
    values = make(torch.randn(12, 9))
    pair, evidence = pair_of(*[lambda x, other: x] * 2, (values, torch.zeros(9)), {})
    declaration = infer(evidence)
    target = target_of(pair, declaration)
    case = case_of(target, {name: size + 2 for name, size in declaration.sizes[0].items()})
    built = build_call(target, case, "cpu").arguments["x"].values
    assert built.dtype == values.dtype and built.numel() > values.numel()
    assert holds(built).all()
