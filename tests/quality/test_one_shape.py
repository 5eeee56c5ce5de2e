"""The customary one-shape test cannot tell the planted faults from the correct controls."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fuzzkern.model.gates import GATES
from tests.quality import catalogue
from tests.quality.catalogue import BLIND, BY_NAME, CONTROLS, FAULTS, as_tuple, ordinary_inputs


@pytest.mark.parametrize("name", BY_NAME)
def test_passes_the_one_shape_test(name, device):
    if BY_NAME[name].cpu_only and device != "cpu":
        pytest.skip("runs on a CPU only")
    assert catalogue.passes_one_shape_test(name, device)


@pytest.mark.parametrize("kernel", [lambda x: x.sum(-1) * 1.1, lambda x: x.sum(-1)[None]])
def test_the_one_shape_test_fails_a_plainly_wrong_kernel(kernel, device, monkeypatch):
    wrong = replace(BY_NAME["sum_blocked"].load(), kernel=kernel)
    monkeypatch.setattr(catalogue.Entry, "load", lambda entry: wrong)
    assert not catalogue.passes_one_shape_test("sum_blocked", device)


def outputs_and_gradients(target, function, device, dtype):
    inputs = ordinary_inputs(target, device, seed=0)
    for name, value in inputs.items():
        if torch.is_tensor(value) and value.is_floating_point():
            inputs[name] = value.to(dtype).requires_grad_(name in target.grad)
    outputs = [out for out in as_tuple(function(**inputs)) if out.is_floating_point()]
    generator = torch.Generator().manual_seed(1)
    if target.grad:
        upstream = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
        outputs += torch.autograd.grad(outputs, [inputs[name] for name in target.grad], upstream)
    return outputs


@pytest.mark.parametrize("name", [control.name for control in CONTROLS])
def test_a_control_matches_its_float64_reference_forward_and_backward(name, device):
    target = BY_NAME[name].load()
    actual = outputs_and_gradients(target, target.kernel, device, torch.float32)
    expected = outputs_and_gradients(target, target.reference, device, torch.float64)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_every_gate_has_two_faults_or_more():
    faults = Counter(fault.gate for fault in FAULTS)
    assert faults.keys() == GATES.keys()
    assert min(faults.values()) >= 2


def test_names_are_unique_and_no_control_names_a_gate():
    assert len(BY_NAME) == len(FAULTS) + len(CONTROLS) + len(BLIND)
    assert all(control.gate is None for control in CONTROLS + BLIND)


def test_the_catalogue_is_listed_without_torch():
    script = "import sys, tests.quality.catalogue; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
