"""Which faults are planted where, which of them a GPU is spared, and what shows that one ran."""

import ast
import textwrap

import pytest

from fuzzkern.model.kernel_source import KernelSource
from fuzzkern.strength.faults import FAULTS
from fuzzkern.strength.known import Known, batches
from fuzzkern.strength.mutants import all_mutants
from tests.support import ROOT


def functions(text, pointers=None, file="/kernels.py"):
    """Each function of the text, which may call any other."""
    text = textwrap.dedent(text)
    lines = text.splitlines(keepends=True)
    found = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    callees = {node.name: f"{file}:{node.lineno}" for node in found}
    spans = ("".join(lines[node.lineno - 1 : node.end_lineno]) for node in found)
    return [
        KernelSource(file, node.lineno, node.name, span, callees, pointers or {})
        for node, span in zip(found, spans, strict=True)
    ]


EVERYTHING = """
def kernel(x_ptr, y_ptr, stride_m, stride_n, M, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    total, blocks = 0.0, tl.cdiv(N, BLOCK)
    for start in range(0, N, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * stride_m + at * stride_n, (at < N) & (row < M), other=0.0)
        total += tl.sum(x.to(tl.float32))
    tl.atomic_add(y_ptr + row, total / (blocks + eps))  # Größe
"""
EXPECTED = {
    "mask dropped": "at * stride_n, True, other=0.0)",
    "condition dropped": "(True) & (row < M)",
    "off by one": "(at <= N) & (row < M)",
    "loop cut short": "range(0, N // BLOCK * BLOCK, BLOCK)",
    "rounded down": "total, blocks = 0.0, (N // BLOCK)",
    "stride swapped": "row * stride_n + at * stride_n",
    "stride dropped": "row * stride_m + at * 1",
    "accumulator narrowed": "total = (total + tl.sum(x.to(tl.float32))).to(tl.float16).to(total.d",
    "accumulator overwritten": "tl.store(y_ptr + row, total / (blocks + eps))",
    "upcast dropped": "total += tl.sum(x)",
    "index narrowed": "row = tl.program_id(0)",
    "padding changed": "other=1)",
    "guard dropped": "total / (blocks))",
    "store dropped": "pass # Größe",
    "sign flipped": "total -= tl.sum(x.to(tl.float32))",
    "factor dropped": "total / (1))",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_fault(fault):
    changed = [m.lines()[1] for m in all_mutants(functions(EVERYTHING)) if m.fault == fault]
    assert any(EXPECTED[fault] in line for line in changed), changed


def test_every_mutant_of_real_kernels_is_other_python_on_the_same_lines():
    count = 0
    for file in [
        *(ROOT / "benchmarks" / "pairs").glob("[a-e]*.py"),
        ROOT / "fuzzkern/glr/wy_vjp.py",
    ]:
        sources = [source for source in functions(file.read_text()) if "tl." in source.text]
        for mutant in all_mutants(sources):
            source, count = mutant.function, count + 1
            lines = mutant.edit.applied(source.text.splitlines(keepends=True), source.line)
            assert len(lines) == source.text.count("\n")
            assert ast.dump(ast.parse("".join(lines))) != ast.dump(ast.parse(source.text))
    assert count > 300


def hazards(text, pointers=None, **options):
    """The lines that have a mutant which may run on a GPU, and those with one that may not."""
    mutants = all_mutants(functions(text, pointers), **options)
    return [
        {m.lines()[0].rpartition("# ")[2] for m in mutants if m.is_hazardous is unsafe}
        for unsafe in (False, True)
    ]


def test_nothing_that_ends_a_while_loop_is_changed_on_a_gpu():
    safe, unsafe = hazards("""
    def smaller(n):
        return n - 1  # helper

    def kernel(x_ptr, n, limit):
        left = n * 2  # start
        total = 0.0
        while left > 0:  # test
            if limit > 3:  # guard
                left = smaller(left)
            total += 2.0  # sum
        tl.store(x_ptr, total)  # store
    """)
    assert (safe, unsafe) == ({"sum", "store"}, {"helper", "start", "test", "guard"})


def test_a_lock_is_always_released_on_a_gpu():
    safe, unsafe = hazards(
        """
        def kernel(x_ptr, lock_ptr, n):
            while tl.atomic_cas(lock_ptr, 0, 1) == 1:
                pass
            tl.store(x_ptr, 1.0)  # data
            if n < 0:  # exit
                return
            tl.atomic_xchg(lock_ptr, 0)  # release
        """,
        {"x_ptr": "float", "lock_ptr": "int"},
    )
    assert (safe, unsafe) == ({"data"}, {"release", "exit"})


def test_a_loop_bound_that_another_kernel_writes_stays_as_it_is_on_a_gpu():
    safe, unsafe = hazards(
        """
        def count(counts_ptr, x_ptr, n):
            tl.store(x_ptr, 0.0)  # data
            tl.store(counts_ptr, n)  # count

        def repeat(counts_ptr, x_ptr, n):
            trips = tl.load(counts_ptr + tl.program_id(0), tl.program_id(0) < n, 0)  # bound
            for _ in range(trips):  # loop
                tl.atomic_add(x_ptr, 1.0)  # sum
        """,
        {"x_ptr": "float", "counts_ptr": "int"},
    )
    assert (safe, unsafe) == ({"data", "loop", "sum"}, {"count", "bound"})


def test_a_helper_that_loads_the_bounds_leaves_the_rest_of_the_kernel_open_to_faults():
    safe, unsafe = hazards(
        """
        def locate(bounds_ptr, row):
            return tl.load(bounds_ptr + row), tl.load(bounds_ptr + row + 1)  # bounds

        def kernel(x_ptr, bounds_ptr, stride):
            first, end = locate(bounds_ptr, tl.program_id(0))
            for at in range(first, end):  # loop
                tl.store(x_ptr + (first + at) * stride, 1.0)  # store
        """,
        {"x_ptr": "float", "bounds_ptr": "int"},
    )
    assert (safe, unsafe) == ({"loop", "store"}, {"bounds"})


def test_an_address_that_no_probe_checks_stays_as_it_is_on_a_gpu():
    text = """
    def kernel(x_ptr, y_ptr, stride, N):
        start = tl.cdiv(N, 2)  # start
        block = tl.make_block_ptr(x_ptr, (N,), (1,), (start,), (16,), (0,))
        x = tl.load(block, boundary_check=(0,))  # block
        x = x * 2  # value
        tl.store(y_ptr + tl.arange(0, 16) * stride, x)  # pointer
    """
    assert hazards(text) == [{"value", "pointer"}, {"start", "block"}]
    assert "pointer" in hazards(text, strays_are_waived=True)[1]


def test_only_a_fault_that_no_access_depends_on_goes_without_probes():
    text = """
    def kernel(x_ptr, y_ptr, stride, N, scale):
        row = tl.program_id(0) * stride  # row
        limit = N * 2  # limit
        if row < limit:  # guard
            x = tl.load(x_ptr + row) * scale  # value
            at = tl.argmax(tl.load(y_ptr + tl.arange(0, 4)) > 0, 0)  # index
            tl.atomic_add(counts_ptr + at, x)
    """
    mutants = all_mutants(
        functions(text, {"x_ptr": "float", "y_ptr": "float", "counts_ptr": "int"})
    )
    marked = [(m.lines()[0].partition("# ")[2], m.needs_probes) for m in mutants]
    assert {pair for pair in marked if pair[0]} == {
        *((mark, True) for mark in ("row", "limit", "guard", "index")),
        ("value", False),
    }


def test_a_line_has_run_if_the_arm_or_the_loop_that_holds_it_has():
    mutants = all_mutants(
        functions("""
        def helper(x):
            return x * 2  # helper

        def kernel(x, n):
            x = x * 3  # top
            if n == 0:
                return
            x = x * 4  # past
            for _ in range(n):
                x = helper(x)
        """)
    )
    evidence = {m.lines()[0].rpartition("# ")[2]: m.evidence for m in mutants}
    assert evidence["top"] == {"kernel:entered"}
    assert evidence["past"] == {"kernel:7:else"}
    assert evidence["helper"] == {
        "helper:entered",
        *(f"kernel:10:trips:{n}" for n in (1, 2, "many")),
    }


def test_compiled_cases_are_grouped_by_the_builds_of_the_mutants_own_kernels():
    def known(name, ours, other, *traits):
        return Known(name, [], traits, "float32", {"ours": ours, "other": other}, 1.0, True)

    cases = [known("a", "1", "1", "x"), known("b", "2", "1", "y", "z"), known("c", "2", "2", "x")]
    assert batches(cases, {"ours"}, compiled=True) == [["b", "c"], ["a"]]
    assert batches(cases, {"ours"}, compiled=False) == [["b", "a", "c"]]
