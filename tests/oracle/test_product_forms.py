"""A declared precision covers a kernel's matrix product, however the reference writes it."""

import pytest
import torch

import fuzzkern as fk
from fuzzkern.model.case import Recipe, Values
from tests.support import broken, case_of


def tf32(x):
    """Cuts the values as a tensor core does, and lets the gradient through."""
    bits = x.detach().contiguous().view(torch.int32) & -(1 << 13)
    return x + (bits.view(torch.float32) - x.detach())


class Dot(torch.autograd.Function):
    """`a @ b` with tf32 operands, forward and backward."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return tf32(a) @ tf32(b)

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        return tf32(dy) @ tf32(b).mT, tf32(a).mT @ tf32(dy)


def by_columns(a, b):
    y = a.new_zeros(len(a), b.shape[1])
    for k in range(len(b)):
        y += torch.outer(a[:, k], b[k])
    return y


def by_scalars(a, b):
    columns = [sum(a[:, k] * b[k, n] for k in range(len(b))) for n in range(b.shape[1])]
    return torch.stack(columns, 1)


def by_addcmul(a, b):
    y = a.new_zeros(len(a), b.shape[1])
    for k in range(len(b)):
        y = y.addcmul(a[:, k, None].repeat(1, b.shape[1]), b[k].repeat(len(a), 1))
    return y


FORMS = {
    "summed": lambda a, b: (a[:, :, None] * b).sum(1),
    "outer": by_columns,
    "einsum": lambda a, b: sum(torch.einsum("m,n->mn", x, y) for x, y in zip(a.T, b, strict=True)),
    "scalars": by_scalars,
    "addcmul": by_addcmul,
}


def product(kernel, reference, precision="tf32", grad=(), M=6, K=3, N=4):
    inputs = {"a": fk.tensor("M K"), "b": fk.tensor("K N")}
    options = {"dims": {"M": M, "K": K, "N": N}, "precision": precision, "grad": grad}
    return fk.target(reference=reference, inputs=inputs, name="t", **options)(kernel)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dims", [{}, {"K": 1}, {"M": 1, "N": 1}], ids=str)
def test_each_form_passes_with_its_gradients(form, dims, device):
    target = product(lambda a, b: Dot.apply(a, b), FORMS[form], grad=["a", "b"], **dims)
    assert broken(target, device=device) == []


@pytest.mark.parametrize("form", FORMS)
def test_each_form_shows_undeclared_tf32_and_an_error_of_two_percent(form):
    assert broken(product(lambda a, b: Dot.apply(a, b), FORMS[form], None)) == ["CMP-01:value"]
    assert broken(product(lambda a, b: a @ b * 1.02, FORMS[form])) == ["CMP-01:value"]


@pytest.mark.parametrize(
    "reference",
    [
        lambda a, b: torch.outer(a[:, 0], b[0]),
        lambda a, b: (a[:, None, :, None] * b.T[None, :, :, None])[:, :, 0, 0],
        lambda a, b: a.expand(-1, b.shape[1]) * b.expand(len(a), -1),
    ],
    ids=["outer", "leading axes", "expanded"],
)
def test_an_outer_product_needs_no_sum(reference):
    assert broken(product(lambda a, b: Dot.apply(a, b), reference, K=1)) == []


def test_a_float16_factor_may_underflow_though_its_product_does_not():
    target = product(
        lambda a, b: a.half().float() @ b.half().float(),
        lambda a, b: (a * b.T).sum(1, keepdim=True),
        "float16",
        N=1,
    )
    values = {"a": Values(scale=2.0**-22), "b": Values(scale=2.0**12)}
    case = case_of(target, tensors={name: Recipe(values=v) for name, v in values.items()})
    assert broken(target, case) == []


def test_a_product_that_is_never_added_up_stays_in_float32():
    target = product(lambda a, b: a * b.T * 1.0001, lambda a, b: a * b.T, M=6, N=6)
    assert broken(target) == ["CMP-01:value"]


@pytest.mark.parametrize("batch", [1, 2])
def test_a_recurrence_is_not_cut_at_every_step(batch):
    def recurrence(state, decay, error=1.0):
        for _ in range(48):
            state = state * decay + decay / 1024
        return state * error

    inputs = {"state": fk.tensor("B 1 4 4"), "decay": fk.tensor("B 1 4 4", range=(0.99, 1))}
    declare = fk.target(
        reference=recurrence, inputs=inputs, dims={"B": batch}, precision="tf32", name="t"
    )
    assert broken(declare(lambda state, decay: recurrence(state, decay))) == []
    assert broken(declare(lambda state, decay: recurrence(state, decay, 1.02))) == ["CMP-01:value"]
