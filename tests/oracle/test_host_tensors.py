"""References that use tensors on the host beside those on the device."""

import pytest
import torch

import fuzzkern as fk
from fuzzkern.model.clock import Clock
from fuzzkern.oracle.noise import LEANING, RECOMPUTING, STYLES, Arithmetic
from fuzzkern.oracle.witness import Witnesses
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.reference.expected import run_reference
from tests.support import broken, case_of

REFERENCES = {
    "a scalar": lambda x: torch.min(x, torch.tensor(0.5)) * x,
    "a computed scalar": lambda x: x / torch.sqrt(torch.tensor(3.0) + 1.5),
    "a scalar on the left": lambda x: torch.tensor(2.0) / (torch.tensor(1.0) + x * x),
    "a whole scalar": lambda x: (x.round() - torch.tensor(3.3).round()) * torch.tensor(0.3) + x,
    "a table": lambda x: x * (torch.arange(x.shape[1]) / 7).cos().to(x),
    "indices": lambda x: x[torch.tensor([1, 0])].exp(),
    "a round trip": lambda x: (x @ x.T).cpu().softmax(-1).to(x.device) @ x,
}

pytestmark = pytest.mark.gpu


def target_of(kernel, reference):
    inputs, dims = {"x": fk.tensor("M N")}, {"M": [2], "N": [24]}
    return fk.target(reference=reference, inputs=inputs, dims=dims, grad=["x"], name="t")(kernel)


@pytest.mark.parametrize("reference", REFERENCES.values(), ids=REFERENCES)
def test_every_kind_of_witness_runs(reference):
    target = target_of(reference, reference)
    call = build_call(target, case_of(target), "cuda:0")
    expected = run_reference(target, call, float("inf"))
    witnesses = Witnesses(target, call, expected, Arithmetic.of("float32", "tf32"), Clock())
    for style in (*STYLES, *LEANING, *RECOMPUTING):
        witnesses.add_extra(style, gradients=True)
    assert all(spread.deviation.max() > 0 for spread in witnesses.spreads.values())


@pytest.mark.parametrize("reference", REFERENCES.values(), ids=REFERENCES)
def test_a_small_error_is_found(reference):
    target = target_of(lambda x: reference(x) * 1.001, reference)
    assert "CMP-01:value" in broken(target, device="cuda")
