"""Descriptors in the interpreter. The expected outcomes are those of a Hopper GPU."""

import contextvars

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import fuzzkern as fk
from fuzzkern.backends.triton import explain
from tests.support import verdict_on

pytestmark = pytest.mark.interpreter


@triton.jit
def access(source, out, row, column, WRITE: tl.constexpr):
    if WRITE:
        source.store([row, column], tl.full([2, 8], 1.0, tl.float32))
    else:
        tl.store(out, tl.sum(source.load([row, column])))


@triton.jit
def describe(x, out, rows, columns, stride, row, column, WRITE: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [rows, columns], [stride, 1], [2, 8])
    access(source, out, row, column, WRITE)


def set_allocator():
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))


def launch(x, shape=(2, 8), stride=8, at=(0, 0), write=False, allocator=True, host=False):
    out, context = torch.zeros(1), contextvars.Context()
    if allocator:
        context.run(set_allocator)
    if host:
        source = TensorDescriptor(x, [*shape], [stride, 1], [2, 8])
        context.run(access[(1,)], source, out, *at, write)
    else:
        context.run(describe[(1,)], x, out, *shape, stride, *at, write)
    return out.item()


@pytest.mark.parametrize(
    ("how", "complaint"),
    [
        ({"allocator": False}, "no allocator was set"),
        ({"at": (0, 3)}, "innermost offset is 12 bytes"),
        ({"at": (0, 2), "host": True, "write": True}, "innermost offset is 8 bytes"),
        ({"at": (-1, 0), "write": True}, "negative offset"),
        ({"shape": (0, 8)}, "is empty"),
        ({"stride": 5}, "16-byte aligned"),
        ({"stride": 5, "host": True}, "16-byte aligned"),
        ({"stride": -8}, "between 0 and"),
    ],
)
def test_what_fails_on_a_gpu_is_the_kernels_error(how, complaint):
    with pytest.raises(Exception, match=complaint) as caught:
        launch(torch.ones(16), **how)
    assert explain(caught.value) is caught.value


@pytest.mark.parametrize("host", [False, True])
def test_a_base_must_be_aligned(host):
    with pytest.raises((AssertionError, ValueError), match="16-byte aligned"):
        launch(torch.ones(17)[1:], host=host)


@pytest.mark.parametrize(
    ("how", "total"),
    [
        ({"allocator": False, "host": True}, 16),
        ({"at": (-1, -4)}, 4),
        ({"stride": 0}, 16),
        ({"shape": (2, 5)}, 10),
    ],
)
def test_what_a_gpu_allows(how, total):
    assert launch(torch.ones(16), **how) == total


def test_a_store_runs_on_to_a_multiple_of_16_bytes():
    launch(x := torch.zeros(16), shape=(1, 5), write=True)
    assert x.tolist() == [1] * 8 + [0] * 8


@pytest.mark.parametrize("sets_its_own", [False, True])
def test_a_backward_pass_needs_an_allocator_of_its_own(sets_its_own):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            set_allocator()
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            context = contextvars.copy_context()  # So that the thread keeps nothing of this test.
            if sets_its_own:
                context.run(set_allocator)
            context.run(describe[(1,)], torch.ones(16), torch.zeros(1), 2, 8, 8, 0, 0, False)
            return gradient * 2

    declare = fk.target(
        reference=lambda x: x * 2, inputs={"x": fk.tensor("N")}, dims={"N": (1, 4)}, grad=["x"]
    )
    verdict = contextvars.copy_context().run(verdict_on, declare(lambda x: Double.apply(x)))
    complaints = ["no allocator" in violation.message for violation in verdict.violations]
    assert complaints == ([] if sets_its_own else [True])
