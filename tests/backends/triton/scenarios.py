"""Launches whose traces must agree between the interpreter and probed, compiled kernels.

`python scenarios.py MODE` prints them as JSON. Every stray access stays inside a larger buffer, so
none can fault a device even if the probes miss it.
"""

import contextlib
import dataclasses
import json
import runpy
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import triton
import triton.language as tl

from fuzzkern.backends.triton import flush, install, possible_features, tracing
from fuzzkern.backends.triton.instrument import kernel as instrumenter
from fuzzkern.fuzzer.operand_features import value_classes
from fuzzkern.model.formulas import LAST
from fuzzkern.model.trace import NeedsCompile, Region, Trace

GUARD = 256
SENTINEL = -7
LOCK = tl.constexpr(SENTINEL)


@triton.jit
def clipped(source, at, n, DOUBLE: tl.constexpr):
    values = tl.load(
        source + at,
        mask=at < n,
        other=0.0,
    )
    if DOUBLE:
        values = values + values
    return values


@triton.jit(do_not_specialize=["n"])
def branchy(x, out, n, DOUBLE: tl.constexpr):
    if n == 5:
        return
    lanes = tl.arange(0, 4)
    total = tl.zeros([4], tl.float32)
    for start in tl.range(0, n, 4, num_stages=2):
        total += clipped(x, start + lanes, n, DOUBLE)
    for i in range(n, 0, -8):
        total += i
    for _ in tl.static_range(2):
        total += 1.0 if n > 3 else 2.0
    left = n
    while left > 6:
        left -= 3
    if left % 2 == 0:
        tl.atomic_add(out + 4, tl.sum(total))
    elif n > 8:
        total += clipped(x, lanes + 16, n, DOUBLE)
    (out + lanes).store(total, lanes < n)


@triton.jit(do_not_specialize=["reads", "writes", "shift"])
def copy_rows(x, out, reads, writes, shift):
    at = tl.program_id(1) * 8 + tl.arange(0, 2)[:, None] * 4 + tl.arange(0, 4)[None, :]
    source, target = x + at + shift, out + at
    for _ in range(reads - reads + 2):
        values = tl.load(source, at < reads, 0.0)  # The read.
        tl.store(target, values + 1.0, at < writes)  # The write.
        source += shift - shift


@triton.jit(do_not_specialize=["n", "distance"])
def indirect(tensors, table, address: tl.pointer_type(tl.float32), out, n, distance):
    """Correct, though no read is of the tensor that its pointer seems to come from."""
    first, second = tensors
    lanes = tl.arange(0, 4)
    total = tl.load(tl.load(table).to(first.dtype) + lanes)
    total += tl.load(address + lanes)
    total += tl.load(tl.where(lanes < 2, first + lanes, second + lanes))
    for _ in range(n):
        total += tl.load(first + lanes)
        first, second = second, first
    tl.store(out + lanes, total)
    tl.store(out + 4, tl.load(tensors[0] + distance))


@triton.jit(do_not_specialize=["slot"])
def swap(locks, slot):
    tl.atomic_add(locks, tl.atomic_cas(locks + slot, LOCK, 1) * 0)


@triton.jit(do_not_specialize=["n"])
def soft_sum(x, out, n, scale, shift):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    values = tl.load(x + at, at < n, 0.0) * scale + shift
    if x.dtype.element_ty == tl.float32 and tl.load(x + 3) > 2.5:
        total = tl.sum(values) + tl.max(values) + tl.exp(shift)
        tl.store(out + tl.program_id(0), tl.where(total > 1.0, 1.0, 0.0))


@triton.jit
def halved(value, n):
    if n > 2:
        return value * 0.5
    return value


@triton.jit
def not_inlined(out, n):
    for i in range(n):
        tl.store(out + i, halved(tl.load(out + i), n))


def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)


def add_up(out, BLOCK: tl.constexpr):
    tl.atomic_add(out + tl.arange(0, BLOCK), 1.0)


def gather_own(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.load(out + tl.load(out + tl.arange(0, BLOCK))))


def square(out, BLOCK: tl.constexpr, TIMES: tl.constexpr, PRECISION: tl.constexpr):
    at = out + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(at)
    for _ in tl.static_range(TIMES):
        x = tl.dot(x, x, input_precision=PRECISION)
    tl.store(at, x)


def refuse(out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 64)


class Bench:
    def __init__(self, device, **settings):
        self.device, self.trace, self.buffers = device, Trace(**settings), {}

    def tensor(self, name, size, dtype=torch.float32):
        buffer = torch.full((size + 2 * GUARD,), SENTINEL, dtype=dtype, device=self.device)
        tensor = buffer[GUARD : GUARD + size].copy_(torch.arange(size))
        start, self.buffers[name] = buffer.data_ptr(), buffer
        extent = (start, start + buffer.nbytes)
        self.trace.regions.append(Region(name, tensor.data_ptr(), 4, (size,), (1,), extent))
        return tensor

    def seen(self):
        trace = self.trace
        bodies = {name: buffer[GUARD:-GUARD] for name, buffer in self.buffers.items()}
        guards = [torch.cat([b[:GUARD], b[-GUARD:]]) for b in self.buffers.values()]
        bad = trace.bad_access and dataclasses.asdict(trace.bad_access)
        return {
            "features": sorted(trace.features),
            "operands": {
                f"{row.formulas.name} {row.turn}": [
                    [node.op, node.line, None if value is None else f"{value + 0.0:.5g}"]
                    for node, value in zip(
                        row.formulas.nodes, row.formulas.evaluate(values, LAST), strict=True
                    )
                ]
                for row, values in trace.operands.items()
            },
            "classes": sorted(
                {
                    feature.rpartition(":")[2]
                    for row, values in trace.operands.items()
                    for feature in value_classes(row.formulas, values)
                }
            ),
            "possible": sorted(possible_features(trace)),
            "bad": bad and {**bad, "file": Path(bad["file"]).name, "program": [*bad["program"]]},
            "values": {name: body.tolist() for name, body in bodies.items()},
            "guards intact": all(bool((guard == SENTINEL).all()) for guard in guards),
            "feedback": trace.feedback,
            "launches": trace.launches,
        }


def run_branchy(bench, n, double):
    branchy[(2,)](bench.tensor("x", 32), bench.tensor("out", 5), n, double)


def run_copy(bench, reads, writes, shift):
    copy_rows[(1, 2)](bench.tensor("x", 11), bench.tensor("out", 13), reads, writes, shift)


def run_unguarded(bench, writes):
    """The storage of a tensor that has no region is valid, and no more."""
    bench.tensor("buffer", 13)
    buffer = bench.buffers["buffer"]
    storage = buffer.untyped_storage()[4 * GUARD : 4 * (GUARD + 13)]
    bench.trace.regions.clear()
    copy_rows[(1, 2)](bench.tensor("x", 11), buffer.new_empty(0).set_(storage)[:2], 11, writes, 0)


def run_indirect(bench, known):
    first, second, third = (bench.tensor(name, 4) for name in ("first", "second", "third"))
    if not known:
        bench.trace.regions.pop()
    table = torch.tensor([third.data_ptr()], device=bench.device)
    distance = (second.data_ptr() - first.data_ptr()) // 4 * known
    indirect[(1,)]((first, second), table, third.data_ptr(), bench.tensor("out", 5), 3, distance)


def run_soft_sum(bench, programs, scale, shift):
    soft_sum[(programs,)](bench.tensor("x", 11), bench.tensor("out", 3), 11, scale, shift)


def run_swap(bench, slot):
    swap[(1,)](bench.tensor("locks", 2, torch.int32), slot)


def run_two(bench):
    """The first bad access is the one kept, across launches and across flushes."""
    x, out = bench.tensor("x", 11), bench.tensor("out", 13)
    copy_rows[(1, 2)](x, out, 11, 11, 0)
    flush(bench.trace)
    assert bench.trace.features and not bench.trace.bad_access
    copy_rows[(1, 2)](x, out, 11, 14, 0)
    copy_rows[(1, 2)](x, out, 12, 0, 0)


CORRECT = {f"branchy {n}": (run_branchy, n, n > 8) for n in (0, 1, 4, 5, 7, 10, 12, 17)} | {
    "copy": (run_copy, 11, 13, 0),
    "storage": (run_unguarded, 13),
    "swap": (run_swap, 1),
    "ordinary": (run_soft_sum, 3, 1.0, 0.5),
    "overflow": (run_soft_sum, 2, 1.0, 100.0),
    "underflow": (run_soft_sum, 2, 1.0, -200.0),
    "cancellation": (run_soft_sum, 1, 1.0, -1.5),
    "tie": (run_soft_sum, 1, 0.0, 2.0),
}
STRAY = {
    "over-read": (run_copy, 14, 11, 0),
    "under-read": (run_copy, 4, 0, -2),
    "over-write": (run_copy, 11, 16, 0),
    "past the storage": (run_unguarded, 14),
    "stray swap": (run_swap, 2),
    "two": (run_two,),
}
# What a suppressed load reads differs from the interpreter's poison.
SUPPRESSED = {"wide over-read": (run_copy, 16, 13, 0)}
UNCHECKED = {
    "table": (run_indirect, False),
    "next tensor": (run_indirect, True),
    "not inlined": (lambda bench: not_inlined[(1,)](bench.tensor("out", 3), 3),),
}


TOGETHER = {name: each for name, each in (CORRECT | STRAY).items() if each[0] is not run_two}
"""`run_two` reads its probes half way."""


def observe(scenarios, device, probed):
    seen = {}
    for name, (run, *arguments) in scenarios.items():
        bench = Bench(device, probed=probed)
        with tracing(bench.trace):
            run(bench, *arguments)
        seen[name] = bench.seen()
    return seen


def observe_together(scenarios, device):
    """All are launched before the probes of any are read."""
    benches = {name: Bench(device, probed=True, read_later=True) for name in scenarios}
    for name, (run, *arguments) in scenarios.items():
        with tracing(benches[name].trace):
            run(benches[name], *arguments)
    for bench in benches.values():
        assert bench.trace.unread
        bench.trace.read_later = False
        flush(bench.trace)
    return {name: bench.seen() for name, bench in benches.items()}


def compile_elsewhere(device):
    """Each new jit function of the same source stands for another process."""
    out = torch.zeros(4, device=device)

    def attempt(kernel, **settings):
        trace = Trace(**settings)
        try:
            with tracing(trace):
                kernel[(1,)](out, 4)
        except NeedsCompile as error:
            return error.key
        except Exception as error:
            return type(error).__name__
        return [*trace.feedback.values(), trace.compile_seconds > 0]

    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        seen = {}
        for name, function, probed in [
            ("plain", fill, False),
            ("probed", fill, True),
            ("broken", refuse, False),
        ]:
            here, spare = triton.jit(function), triton.jit(function)
            steps = [(here, False), (here, False), (spare, True), (here, False), (here, False)]
            seen[name] = [attempt(kernel, probed=probed, may_compile=may) for kernel, may in steps]
    return seen


MOVABLE = """
import triton, triton.language as tl

@triton.jit
def overrun(out, n):
    tl.store(out + n + tl.arange(0, 4), 1.0)
"""


def share_instrumented(device):
    """After each launch: the binaries in the cache, and the folder that the stray is blamed on."""
    seen = {"binaries": [], "blamed": []}
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        for place, n in (("first", 16), ("first", 15), ("second", 16)):
            (file := Path(folder, place, "kernel.py")).parent.mkdir(exist_ok=True)
            file.write_text(MOVABLE)
            kernel = runpy.run_path(str(file), run_name="movable")["overrun"]
            with tracing(trace := Trace(probed=True)):
                kernel[(1,)](torch.zeros(16, device=device), n)
            seen["binaries"].append(len([*Path(folder).glob("*/*.cubin")]))
            seen["blamed"].append(Path(trace.bad_access.file).parent.name)
    return seen


def outlast_the_compiler(device):
    """What two processes get from a kernel whose probes are too slow to compile."""
    with (
        tempfile.TemporaryDirectory() as folder,
        triton.knobs.cache.scope(),
        mock.patch.multiple(instrumenter, COMPILE_SECONDS=1, link=lambda *_: time.sleep(30)),
        mock.patch("os.sched_getaffinity", return_value={0, 1}),
    ):
        triton.knobs.cache.dir = folder
        with tracing(trace := Trace(probed=True)):
            triton.jit(fill)[(1,)](torch.zeros(4, device=device), 4)
        with tracing(later := Trace(probed=True, may_compile=False)):
            triton.jit(fill)[(1,)](torch.zeros(4, device=device), 4)
    return [trace.feedback["fill"], later.feedback["fill"]]


def instrumented_warps(device):
    """How many warps the instrumented build has, for kernels that ask for two."""

    def warps(function, block, *more, dtype=torch.float32):
        out = torch.zeros(block, dtype=dtype, device=device)
        plain = triton.jit(function).warmup(out, block, *more, grid=(1,), num_warps=2)
        return instrumenter.instrumented_kernel(plain).kernel.metadata.num_warps

    return {
        "small": warps(fill, 64),
        "large": warps(fill, 1024),
        "atomic": warps(add_up, 512),
        "indices": warps(gather_own, 512, dtype=torch.int32),
        "a product": warps(square, 1024, 1, "tf32"),
        "two products": warps(square, 1024, 2, "tf32"),
        "a split product": warps(square, 1024, 1, "tf32x3"),
    }


def lose_the_device(device):
    """Two processes in turn, in each of which the wait after the launch fails."""
    seen = []
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        for _ in range(2):
            trace, out = Trace(probed=True, blocking=True), torch.zeros(4, device=device)
            waits = mock.patch("torch.cuda.synchronize", side_effect=[None, RuntimeError("lost")])
            with tracing(trace), waits, contextlib.suppress(RuntimeError):
                triton.jit(fill)[(1,)](out, 4)
            seen.append([trace.fault.kernel, trace.fault.instrumented, trace.feedback["fill"]])
    return seen


def compiled(device):
    return {
        "probed": observe(CORRECT | STRAY | SUPPRESSED | UNCHECKED, device, True),
        "together": observe_together(TOGETHER, device),
        "plain": observe(CORRECT | UNCHECKED, device, False),
        "elsewhere": compile_elsewhere(device),
        "shared": share_instrumented(device),
        "lost": lose_the_device(device),
        "warps": instrumented_warps(device),
        "slow": outlast_the_compiler(device),
    }


def interpreted():
    return observe(CORRECT | STRAY, "cpu", True)


def simulated():
    import simulator

    triton.runtime.driver.set_active(simulator.driver())
    return compiled("cpu")


if __name__ == "__main__":
    install()
    with contextlib.redirect_stdout(sys.stderr):
        result = {"interpreted": interpreted, "simulated": simulated}[sys.argv[1]]()
    print(json.dumps(result))
