"""The reverse-state scan and the WY VJP, each alone."""

import pytest
import torch

from fuzzkern.glr import stages


@pytest.mark.parametrize("target", ["glr_reverse_scan", "glr_wy_vjp"])
def test_a_stage_agrees_with_its_reference(target, fuzz):
    progress = fuzz(target, cases=12)
    assert not progress.findings
    assert progress.targets[0].tested


def test_the_wy_vjp_is_that_of_a_triangular_solve(device):
    rng = torch.Generator().manual_seed(0)
    erase, v, w, du = torch.randn(4, 16, 16, generator=rng, dtype=torch.float64).to(device)
    leaves = [x.requires_grad_() for x in (v, w, (erase / 4).tril(-1))]
    system = leaves[2] + torch.eye(16, device=device)
    u = torch.linalg.solve_triangular(system, w * v, upper=False)
    expected = torch.autograd.grad(u, leaves, du)

    inputs = (x.detach().float()[None, :, None] for x in (system.inverse(), u, v, w, du, du))
    dv, dw, _, _, d_erase = (x[0, :, 0].double() for x in stages.wy_vjp(*inputs))
    for actual, exact in zip((dv, dw, d_erase), expected, strict=True):
        mask = torch.ones_like(exact).tril() if actual is d_erase else 1
        assert ((actual - exact) * mask).norm() < 1e-5 * exact.norm()


@pytest.mark.parametrize(
    ("square", "carry", "message"),
    [
        ((1, 20, 1, 32), (1, 1, 1, 4), "C in"),
        ((1, 19, 1, 16), (1, 2, 1, 4), "the square must have shape"),
        ((1, 20, 1, 16), (1, 1, 1, 4), "carry must have shape"),
    ],
)
def test_shapes_that_disagree_are_refused(square, carry, message):
    tokens, state = torch.zeros(1, 20, 1, 4), torch.zeros(1, 1, 4, 4)
    with pytest.raises(ValueError, match=message):
        stages.reverse_scan(
            torch.zeros(square), tokens, tokens, torch.zeros(carry), tokens, tokens, state
        )
