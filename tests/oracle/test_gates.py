import itertools

import pytest
import torch

import fuzzkern as fk
from fuzzkern.model.case import Layout, Mark, Recipe, Values
from tests.support import broken, case_of, verdict_on

CALLS = itertools.count()
KEPT = {}


def doubling(kernel, reference=lambda x: 2 * x, **options):
    inputs = {"x": fk.tensor("M N")}
    dims = {"M": (1, 4), "N": (1, 8)}
    return fk.target(reference=reference, inputs=inputs, dims=dims, name="t", **options)(kernel)


def holding(value):
    return {"x": Recipe(values=Values(marks=(Mark(value, ((0, 1), (0, 1))),)))}


def leaves_last_column(x):
    y = torch.empty_like(x)
    y[:, :-1] = 2 * x[:, :-1]
    return y


def writes_past_the_end(x):
    x.as_strided((1,), (1,), x.numel()).zero_()
    return 2 * x


def remembers_by_shape(x):
    return KEPT.setdefault((x.shape, x.device), 2 * x).clone()


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (lambda x: x + x, []),
        (lambda x: 2.0001 * x, ["CMP-01:value"]),
        (lambda x: (2 * x)[0], ["CMP-03:shape"]),
        (lambda x: (2 * x, x + 1), ["CMP-03:count"]),
        (lambda x: (2 * x).double(), ["PRC-01:dtype"]),
        (lambda x: (2 * x).as_subclass(Subclass), ["RES-01:type"]),
        (lambda x: (2 * x).to("meta"), ["RES-01:device"]),
        (lambda x: (2 * x).tolist()[0][0], ["RES-01:type"]),
        (lambda x: x.mul_(2), ["MEM-03:input"]),
        (leaves_last_column, ["MEM-02:unwritten"]),
        (lambda x: 2 * x + 0 * torch.empty_like(x), ["MEM-02:uninitialised"]),
        (lambda x: 2 * x.as_strided(x.shape, x.stride(), 1), ["MEM-01:read"]),
        (writes_past_the_end, ["MEM-01:write"]),
        (lambda x: 2 * x * (1 + next(CALLS) % 2 * 2**-23), ["ORD-02:repeat"]),
        (remembers_by_shape, ["ORD-02:stale"]),
        (lambda x: x[99], ["RUN-01:exception"]),
    ],
)
def test_each_mistake_breaks_its_own_gate_alone(kernel, expected, device):
    assert broken(doubling(kernel), device=device) == expected


@pytest.mark.parametrize(
    ("kernel", "value", "expected"),
    [
        (lambda x: (2 * x).nan_to_num(), "nan", "EXC-01:swallowed"),
        (lambda x: 2 * x * x / x, "0.0", "EXC-01:minted"),
        (lambda x: 2 * x + 0 * x.sum(), "nan", "EXC-01:spread"),
        (lambda x: 3 * x - x, "inf", "EXC-01:class"),
        (lambda x: 2 * x * (x.abs() > 2**-126), "5e-39", "EXC-02:flushed"),
    ],
)
def test_special_values(kernel, value, expected, device):
    target = doubling(kernel)
    assert broken(target, case_of(target, tensors=holding(value)), device) == [expected]


def test_waiving_spread_does_not_waive_swallowed():
    waive = {"EXC-01:spread": "chunked"}
    spreads = doubling(lambda x: 2 * x + 0 * x.sum(), waive=waive)
    swallows = doubling(lambda x: (2 * x).nan_to_num(), waive=waive)
    assert broken(spreads, case_of(spreads, tensors=holding("nan"))) == []
    assert broken(swallows, case_of(swallows, tensors=holding("nan"))) == ["EXC-01:swallowed"]


def test_aliasing_is_allowed_where_the_reference_does_it():
    assert broken(doubling(lambda x: x.view(-1), reference=lambda x: x.flatten())) == []
    assert broken(doubling(lambda x: x, reference=lambda x: x * 1)) == ["ORD-02:alias"]


def test_a_declared_update_is_compared(device):
    def update(factor):
        return lambda x: x.mul_(factor).new_zeros(())

    assert broken(doubling(update(2), update(2), inplace=["x"]), device=device) == []
    assert broken(doubling(update(3), update(2), inplace=["x"]), device=device) == ["CMP-01:value"]
    assert broken(doubling(lambda x: x.mul_(2), inplace=["x"], grad=["x"]), device=device) == []


def test_gradients(device):
    assert broken(doubling(lambda x: 2 * x.detach(), grad=["x"]), device=device) == [
        "CMP-02:missing"
    ]
    assert broken(doubling(lambda x: x + x.detach(), grad=["x"]), device=device) == ["CMP-02:value"]


def test_a_write_to_a_broadcast_input_is_still_a_changed_input():
    target = doubling(lambda x: x.mul_(2))
    case = case_of(target, tensors={"x": Recipe(Layout(broadcast=(0,)))})
    assert broken(target, case) == ["MEM-03:input"]


def test_refusals_and_invalid_cases_are_not_findings():
    assert verdict_on(doubling(lambda x: x[99], rejects=IndexError)).outcome == "rejected"
    assert verdict_on(doubling(lambda x: x, reference=lambda x: x[99])).outcome == "invalid"
