import contextvars
import itertools
import mmap

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from fuzzkern.backends.triton import tracing
from fuzzkern.backends.triton.interpreter.bounds import Bounds
from fuzzkern.model.trace import Region, Trace

pytestmark = pytest.mark.interpreter

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))


def region(name, tensor):
    storage = tensor.untyped_storage()
    buffer = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    shape, strides = tuple(tensor.shape), tensor.stride()
    return Region(name, tensor.data_ptr(), tensor.element_size(), shape, strides, buffer)


def traced(kernel, *args, grid=(1,), poison=0xFF, **regions):
    trace = Trace(regions=[region(*item) for item in regions.items()], poison=poison)
    with tracing(trace):
        kernel[grid](*args)
    return trace


@triton.jit
def copy(source, target, n, stride):
    lanes = tl.program_id(0) * 4 + tl.arange(0, 4)
    values = tl.load(source + lanes * stride, mask=lanes < n)
    tl.store(target + lanes, values, mask=lanes < n)


def test_valid_addresses_are_exactly_the_elements():
    random = np.random.default_rng(0)
    for _ in range(500):
        rank = random.integers(4)
        shape = tuple(random.integers(0, 5, rank).tolist())
        strides = tuple(random.integers(0, 12, rank).tolist())
        indices = itertools.product(*map(range, shape))
        elements = {1000 + 4 * int(np.dot(index, strides)) for index in indices}
        bounds = Bounds([Region("x", 1000, 4, shape, strides, (0, 4000))], [])
        addresses = np.arange(900, 2000)
        assert set(addresses[bounds.valid(addresses, 4)].tolist()) == elements, (shape, strides)


def test_an_over_read_is_named_and_reads_poison():
    x, out = torch.ones(16, dtype=torch.int16)[2:8], torch.zeros(8, dtype=torch.int16)
    bad = traced(copy, x, out, 8, 1, grid=(2,), poison=0x01, x=x).bad_access
    assert out.tolist() == [1] * 6 + [0x0101] * 2
    assert (bad.access, bad.kernel, bad.tensor, bad.offset) == ("read", "copy", "x", 6)
    assert (bad.file, bad.program) == (__file__, (1, 0, 0))
    assert bad.line == copy.fn.__code__.co_firstlineno + 3
    assert bad.source.startswith("values = tl.load")


def test_an_over_write_is_suppressed():
    buffer = torch.zeros(4)
    bad = traced(copy, torch.ones(4), buffer[:3], 4, 1, out=buffer[:3]).bad_access
    assert buffer.tolist() == [1, 1, 1, 0]
    assert (bad.access, bad.tensor, bad.offset) == ("write", "out", 3)


def test_gaps_are_off_limits():
    x = torch.ones(8)[::2]
    assert traced(copy, x, torch.zeros(4), 4, 2, x=x).bad_access is None
    assert traced(copy, x, torch.zeros(4), 4, 1, x=x).bad_access.offset == 1


def test_an_argument_without_a_region_is_bounded_by_its_storage():
    assert traced(copy, torch.ones(4)[:2], torch.zeros(4), 4, 1).bad_access is None
    assert traced(copy, torch.ones(3), torch.zeros(4), 4, 1).bad_access.tensor == "source"
    assert traced(copy, torch.ones(0), torch.zeros(4), 4, 1).bad_access.tensor == "source"


def test_an_int32_offset_overflows_on_lazily_mapped_memory():
    stride = 2**30 + 1
    x = torch.frombuffer(mmap.mmap(-1, 2 * stride + 1), dtype=torch.int8)[::stride]
    x.fill_(7)
    out = torch.zeros(3, dtype=torch.int8)
    version = x._version
    bad = traced(copy, x, out, 3, stride, x=x).bad_access
    assert (bad.tensor, bad.offset) == ("x", 2 * stride - 2**32)
    assert out.tolist() == [7, 7, -1]
    assert (x._version, out._version) == (version, 0)


def test_a_region_reached_through_a_table_of_pointers_is_valid():
    @triton.jit
    def chase(table, out):
        tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))

    x, out = torch.full((1,), 3.0), torch.zeros(1)
    assert traced(chase, torch.tensor([x.data_ptr()]), out, x=x).bad_access is None
    assert out.item() == 3


def test_atomics_are_checked_and_the_line_is_the_helpers():
    @triton.jit
    def bump(counts):
        tl.atomic_add(counts + tl.arange(0, 4), 1)

    @triton.jit
    def kernel(counts):
        bump(counts)
        tl.atomic_cas(counts + 3, 0, 9)

    buffer = torch.zeros(4, dtype=torch.int32)
    bad = traced(kernel, buffer[:3], counts=buffer[:3]).bad_access
    assert buffer.tolist() == [1, 1, 1, 0]
    assert (bad.access, bad.kernel) == ("write", "kernel")
    assert bad.source.startswith("tl.atomic_add")


@pytest.mark.skipif(RELEASE >= (3, 9), reason="Triton 3.9 has no block pointers")
@pytest.mark.parametrize(("checked", "is_bad"), [((0, 1), False), ((0,), True)])
def test_block_pointers(checked, is_bad):
    @triton.jit
    def kernel(x, out, CHECKED: tl.constexpr):
        source = tl.make_block_ptr(x, (3, 3), (3, 1), (0, 0), (2, 4), (1, 0))
        target = tl.make_block_ptr(out, (2, 4), (4, 1), (0, 0), (2, 4), (1, 0))
        for _ in range(2):
            tl.store(target, tl.load(source, boundary_check=CHECKED, padding_option="zero"))
            source = tl.advance(source, (2, 0))

    x, out = torch.arange(9.0).view(3, 3), torch.ones(2, 4)
    assert (traced(kernel, x, out, checked, x=x).bad_access is not None) == is_bad
    assert is_bad or out.tolist() == [[6, 7, 8, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(("rows", "is_bad"), [(3, False), (4, True)])
def test_descriptors(rows, is_bad):
    from triton.tools.tensor_descriptor import TensorDescriptor

    @triton.jit
    def kernel(x, target, rows):
        tile = tl.make_tensor_descriptor(x, [rows, 4], [4, 1], [4, 4]).load([0, 0])
        target.store([0, 0], tile)
        target.atomic_add([0, 0], tile)

    x, out = torch.ones(3, 4), torch.zeros(4, 4)
    context = contextvars.Context()
    context.run(triton.set_allocator, lambda size, *_: torch.empty(size, dtype=torch.int8))
    trace = context.run(traced, kernel, x, TensorDescriptor.from_tensor(out, [4, 4]), rows, x=x)
    assert (trace.bad_access is not None) == is_bad
    assert is_bad or out.sum(1).tolist() == [8, 8, 8, 0]
