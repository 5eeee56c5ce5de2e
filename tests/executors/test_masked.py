"""`fk.masked`: every check passes over the elements outside a reference's mask."""

import pytest
import torch

import fuzzkern as fk
from fuzzkern.model.case import Layout, Recipe
from tests.support import broken, case_of, verdict_on

X = {"x": fk.tensor("M N", range=(-9, 9))}


def declare(kernel, reference, inputs=X, **options):
    dims = {"M": (1, 6), "N": (1, 8)}
    return fk.target(reference=reference, inputs=inputs, dims=dims, name="k", **options)(kernel)


def first(x, rows=4):
    return torch.arange(len(x), device=x.device)[:, None] < rows


def running_sums(x):
    return fk.masked(x.cumsum(1), first(x))


def writing(rows, dtype=None):
    def kernel(x):
        out = torch.empty_like(x, dtype=dtype)
        out[:rows] = x[:rows].float().cumsum(1).to(out.dtype)
        return out

    return kernel


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_only_what_is_under_the_mask_has_to_be_written(dtype, device):
    def found(rows):
        target = declare(writing(rows, getattr(torch, dtype)), running_sums, out_dtype=dtype)
        return broken(target, device=device)

    assert found(4) == []
    assert found(3) == ["MEM-02:unwritten"]


def test_a_wrong_value_under_the_mask_is_found_and_a_nan_outside_is_not(device):
    def spoiled(row, value):
        def kernel(x):
            out = x.cumsum(1)
            out[row, 0] = value
            return out

        return broken(declare(kernel, running_sums), device=device)

    assert spoiled(4, torch.nan) == []
    assert spoiled(3, torch.nan) == ["EXC-01:minted"]
    assert spoiled(3, 99) == ["CMP-01:value"]


@pytest.mark.parametrize("layout", [Layout(), Layout(broadcast=(1,))])
def test_the_upstream_gradient_is_zero_outside_the_mask(layout, device):
    seen = []

    def kernel(x):
        out = torch.where(first(x), x.cumsum(1), 7 * x)
        if out.requires_grad:
            out.register_hook(lambda gradient: seen.append(gradient.clone()))
        return out

    target = declare(kernel, running_sums, grad=["x"])
    verdict = verdict_on(target, case_of(target, upstream=(Recipe(layout=layout),)), device)
    assert (verdict.violations, verdict.gradients) == ((), ("x",))
    assert seen[0][:4].all() and not seen[0][4:].any()


def test_a_mask_that_follows_the_values_does_not_look_like_a_stale_output(device):
    inputs = X | {"gate": fk.tensor("M N", range=(-9, 9))}
    target = declare(lambda x: x * 2, lambda x, gate: fk.masked(x * 2, gate > 0), inputs)
    verdict = verdict_on(target, device=device)
    assert not verdict.violations and "repeats" in verdict.exercised


def test_an_empty_mask_tests_no_value():
    target = declare(lambda x: x + 1, lambda x: fk.masked(x * 2, first(x, 0)))
    verdict = verdict_on(target)
    assert not verdict.violations and "values" not in verdict.exercised


@pytest.mark.parametrize("returns", [False, True])
def test_a_masked_inplace_input_says_which_of_its_contents_count(returns, device):
    def reference(x):
        return fk.masked(x.mul_(2), first(x))

    def found(rows):
        def kernel(x):
            x[:rows] *= 2
            x[rows:] = torch.nan
            return x if returns else None

        verdict = verdict_on(declare(kernel, reference, inplace=["x"]), device=device)
        return {violation.place for violation in verdict.violations}

    assert found(4) == set()
    assert found(3) == {"updated x", *["output 0"] * returns}


def test_with_no_reference_the_decorated_function_gives_the_mask(device):
    def found(rows):
        target = declare(lambda x: fk.masked(writing(rows)(x), first(x)), None)
        return broken(target, device=device)

    assert (found(4), found(3)) == ([], ["MEM-02:unwritten"])


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (lambda x: x[:, 0] > 0, r"output 0 has a mask of shape \[6\], .* \[6, 8\]"),
        (lambda x: x[None] > 0, "does not broadcast"),
        (lambda x: first(x).long(), "needs a bool tensor for its mask, not torch.int64"),
    ],
)
def test_a_mask_that_does_not_fit_is_a_mistake(mask, cause):
    with pytest.raises(fk.HarnessError, match=cause):
        broken(declare(lambda x: x * 2, lambda x: fk.masked(x * 2, mask(x))))
