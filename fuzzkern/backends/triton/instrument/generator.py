"""Triton's code generator, with a probe at each branch, loop and access in the user's functions.

A called function cannot name the kernel's parameters, so probes use placeholders for them, which
`link` replaces once the calls are inlined.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import triton.language as tl
from triton.compiler import code_generator
from triton.compiler.code_generator import BoundJITMethod, CodeGenerator
from triton.language.semantic import TritonSemantic
from triton.runtime.jit import JITFunction

from fuzzkern.backends.triton import hints
from fuzzkern.backends.triton.instrument import operands
from fuzzkern.backends.triton.instrument.emit import Emitter
from fuzzkern.backends.triton.instrument.layout import DECOY, PROMISE, WORDS_A_NODE
from fuzzkern.backends.triton.instrument.promises import HintChecker
from fuzzkern.backends.triton.sites import ARMS, MASK_POSITIONS, MASKS, TRIPS
from fuzzkern.backends.triton.source import call_line, is_users
from fuzzkern.model.formulas import MEASURES, Node
from fuzzkern.runtime.formula_reader import read_formulas

PLACEHOLDER = "fuzzkern."

_PROMISES = ("assume", "device_assert", *hints.HINTS)
_MOST_MEASURES, _MOST_MEASURED_LANES = 4, 4096
"""Blocks that one kernel measures, and their size. Each is a reduction: slow to compile."""


@dataclass
class Probes:
    """Those placed in one kernel. A position in a list is a number that the device reports."""

    features: list[str] = field(default_factory=list)
    accesses: list[tuple[str, int, str, int]] = field(default_factory=list)
    """Read or write, bytes a lane, file and line."""
    pointer_types: list[Any] = field(default_factory=list)
    """For each access."""
    promises: list[tuple[str, bool, str, int]] = field(default_factory=list)
    """The builtin, whether breaking it could fault the device, file and line."""
    formulas: list[tuple[str, tuple[Node, ...]]] = field(default_factory=list)
    """Each function's name and nodes. Their words follow each other in this order."""
    words: set[str] = field(default_factory=set)
    """The names of the builtins that it calls, and of their keyword arguments."""
    measures: int = 0
    kernel: Any = None
    """The generator of the kernel's own function."""
    entry: Any = None
    """That function's first block."""
    builtin_depth: int = 0


@contextlib.contextmanager
def probing(probes: Probes) -> Iterator[None]:
    """Triton makes a generator for each function, and finds the class by its global name."""
    code_generator.CodeGenerator, _Generator.probes = _Generator, probes
    try:
        yield
    finally:
        code_generator.CodeGenerator, _Generator.probes = CodeGenerator, Probes()


class _Computed(ast.expr):
    """A node whose value comes from a Python function."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        super().__init__()
        self.compute = compute


class _Noted(ast.expr):
    """An expression whose value is noted as that of a node of the function's formulas."""

    _fields = ("value",)

    def __init__(self, value: ast.expr, index: int) -> None:
        super().__init__(value)  # type: ignore[arg-type, call-arg]
        self.value, self.index = value, index


def _known(value: Any) -> _Computed:
    return _Computed(lambda: value)


def _changed(node: Any, **fields: Any) -> Any:
    """A copy, since the body of a loop is visited more than once."""
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


class _Generator(CodeGenerator):
    probes: ClassVar[Probes] = Probes()
    semantic: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.noinline = False
        self.emit = Emitter(self.builder)
        self.line = 0
        if self.is_kernel:
            self.probes.kernel = self
        # What a builtin calls, such as a reduction's combiner, runs lane by lane.
        self._probed = is_users(self.jit_fn.fn) and not self.probes.builtin_depth
        if self._probed:
            self.semantic = _Semantic(self)
            self._first_line = _definition_line(self.jit_fn)

    def note(self, line: int, states: Sequence[str], index: Any) -> None:
        """Set the flag of `states[index]`. `line` counts from the function's `def`."""
        site = f"{self.jit_fn.__name__}:{self._first_line + line - 1}"
        features, emit = self.probes.features, self.emit
        if f"{site}:{states[0]}" not in features:
            features += [f"{site}:{state}" for state in states]
        slot = emit.add(features.index(f"{site}:{states[0]}"), index)
        emit.call(tl.store, emit.pointer(self.parameter("flags"), slot, tl.int8), 1)

    def parameter(self, name: str) -> Any:
        return self.emit.placeholder(PLACEHOLDER + name, [], tl.int64)

    def guard(self, access: str, pointers: Any, mask: Any) -> Any:
        """`mask`, or no lane at all if one of them is out of bounds."""
        semantic, probes = self.emit.semantic, self.probes
        mask = semantic.to_tensor(True) if mask is None else mask
        pointers, mask = semantic.broadcast_impl_value(pointers, mask)
        name = f"{PLACEHOLDER}{len(probes.accesses)}"
        file = self.jit_fn.fn.__code__.co_filename
        line = self._first_line + self.line - 1
        probes.accesses.append((access, hints.width(pointers), file, line))
        probes.pointer_types.append(pointers.type)
        return self.emit.placeholder(name, [pointers, mask], mask.type)

    def call_Function(self, node: Any, fn: Any, args: Any, kws: Any) -> Any:
        if isinstance(node, ast.Call):
            self.line = call_line(node)
        if self._probed and (promise := _promise_name(fn)):
            if promise in hints.HINTS:
                return self._check_hint(promise, *args, **kws)
            return getattr(self, f"_check_{promise}")(*args, **kws)
        is_builtin = not isinstance(fn, JITFunction | BoundJITMethod)
        self.probes.words |= {getattr(fn, "__name__", ""), *kws} if is_builtin else set()
        self.probes.builtin_depth += is_builtin
        try:
            return super().call_Function(node, fn, args, kws)
        finally:
            self.probes.builtin_depth -= is_builtin

    def visit_Assert(self, node: ast.Assert) -> Any:
        if not self._probed:
            return super().visit_Assert(node)
        condition = self.visit(node.test)
        self.line = node.lineno
        return self._check_device_assert(condition)

    # The instrumented kernel checks each promise in place of making it, so a false one is harmless.

    def _check_assume(self, cond: Any) -> None:
        self._promise("assume", self.emit.any(self._is_zero(cond)), may_fault=False)

    def _check_device_assert(self, cond: Any, msg: Any = "", mask: Any = None) -> None:
        semantic, failed = self.emit.semantic, self._is_zero(cond)
        if _plain(mask) is not None:
            failed = semantic.and_(failed, semantic.not_(self._is_zero(mask)))
        self._promise("device_assert", self.emit.any(failed), bool(self.builder.options.debug))

    def _check_hint(self, hint: str, input: Any, values: Any) -> Any:
        for claim in hints.claims(hint, input, values):
            ragged = hints.may_be_ragged(hint, input, self.probes.kernel.jit_fn.fn)
            self._promise(hint, HintChecker(self.emit, input).is_false(hint, claim, ragged), True)
        return input

    def _is_zero(self, condition: Any) -> Any:
        semantic = self.emit.semantic
        return semantic.not_(semantic.cast(semantic.to_tensor(condition), tl.int1))

    def _promise(self, builtin: str, is_false: Any, may_fault: bool) -> None:
        promises, file = self.probes.promises, self.jit_fn.fn.__code__.co_filename
        record = self.emit.add(self.parameter("stray"), PROMISE)
        self.emit.record(is_false, record, self.parameter("launch"), (len(promises), 0, 0))
        promises.append((builtin, may_fault, file, self._first_line + self.line - 1))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        if self._probed:
            name, known = self.jit_fn.__name__, self.probes.formulas
            read = read_formulas(node, name, _Noted, is_kernel=True, first_line=self._first_line)
            if (name, read.nodes) not in known:
                known.append((name, read.nodes))
            earlier = known[: known.index((name, read.nodes))]
            self._nodes, self._first_node = read.nodes, sum(len(nodes) for _, nodes in earlier)
        return super().visit_FunctionDef(node)

    def visit_compound_statement(self, statements: Any) -> Any:
        if self.is_kernel and self.probes.entry is None:
            self.probes.entry = self.builder.get_insertion_block()
        return super().visit_compound_statement(statements)

    def visit__Noted(self, noted: _Noted) -> Any:
        value, node = self.visit(noted.value), self._nodes[noted.index]
        if node.op in MEASURES and isinstance(value, tl.tensor) and value.type.is_block():
            is_large = value.type.numel > _MOST_MEASURED_LANES
            if is_large or self.probes.measures >= _MOST_MEASURES or not value.dtype.is_floating():
                return value
            self.probes.measures += 1
        self._write_word(noted.index, operands.noted(self.emit, node, value))
        if node.op == "program" and isinstance(value, tl.tensor):
            self._write_word(node.args[0], self.emit.call(tl.num_programs, node.about))
        return value

    def _write_word(self, index: int, value: Any) -> None:
        if value is not None:
            emit, offset = self.emit, 8 * WORDS_A_NODE * (self._first_node + index)
            address = emit.pointer(self.parameter("words"), offset, tl.int64)
            emit.call(tl.store, address, operands.word(emit, value))

    def visit__Computed(self, node: _Computed) -> Any:
        return node.compute()

    def visit_If(self, node: ast.If) -> Any:
        return super().visit_If(self._branch(node))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return super().visit_IfExp(self._branch(node))

    def _branch(self, node: ast.If | ast.IfExp) -> ast.AST:
        if not self._probed or self.visiting_arg_default_value:
            return node
        condition = self.visit(node.test)
        is_runtime = isinstance(condition, tl.tensor)
        arm = self.emit.arm(condition) if is_runtime else int(not _plain(condition))
        self.note(node.lineno, ARMS, arm)
        return _changed(node, test=_known(condition))

    def visit_For(self, node: Any) -> Any:
        if not self._probed:
            return super().visit_For(node)
        kind = self.visit(node.iter.func)
        args = [self.visit(arg) for arg in node.iter.args]
        keywords = dict(map(self.visit, node.iter.keywords))
        loop = (tl.range if kind is range else kind)(*args, **keywords)
        span, step = self.emit.subtract(loop.end, loop.start), _plain(loop.step)
        if not isinstance(step, tl.tensor) and step < 0:
            span, step = self.emit.subtract(loop.start, loop.end), -step
        self.note(node.lineno, TRIPS, self.emit.trip_class(span, step))

        # The options of `tl.range` are left out. They ask for pipelining and warp specialisation,
        # whose passes can abort the process on a loop with branches inside.
        bounds = [_known(bound) for bound in (loop.start, loop.end, loop.step)]
        return super().visit_For(_changed(node, iter=ast.Call(_known(kind), [*bounds], [])))

    def visit_While(self, node: ast.While) -> None:
        if not self._probed:
            return super().visit_While(node)
        name, emit = f"fuzzkern_trips_{node.lineno}", self.emit
        self.set_value(name, emit.wide(0))
        count = _Computed(lambda: self.set_value(name, emit.add(self.lscope[name], 1)))
        super().visit_While(_changed(node, body=[count, *node.body]))
        self.note(node.lineno, TRIPS, emit.trip_class(self.lscope[name], 1))


def _promise_name(function: Any) -> str | None:
    return next((name for name in _PROMISES if function is getattr(tl, name)), None)


def _definition_line(function: Any) -> int:
    """Triton numbers a function's nodes from its `def`, below any decorators."""
    lines = enumerate(function.raw_src, start=function.starting_line_number)
    return next(number for number, text in lines if text.lstrip().startswith("def "))


def _is_plain_pointer(value: Any) -> bool:
    is_pointer = isinstance(value, tl.tensor) and value.dtype.is_ptr()
    return is_pointer and not value.dtype.element_ty.is_block()


class _Semantic(TritonSemantic):
    """Every way to spell an access, as a function, a method or an alias, ends up here."""

    def __init__(self, generator: _Generator) -> None:
        super().__init__(generator.builder)
        self._generator = generator
        for name in filter(functools.partial(hasattr, self), MASK_POSITIONS):
            setattr(self, name, functools.partial(self._masked, name))

    def _masked(self, name: str, *args: Any, **kwargs: Any) -> Any:
        generator, position = self._generator, MASK_POSITIONS[name]
        pointers, mask = args[0], args[position]
        if _is_plain_pointer(pointers):
            if mask is not None:
                generator.note(generator.line, MASKS, generator.emit.mask_state(mask))
            elif name.startswith("atomic"):
                generator.note(generator.line, MASKS, 0)
            mask = generator.guard("read" if name.endswith("load") else "write", pointers, mask)
        access = getattr(generator.emit.semantic, name)
        return access(*args[:position], mask, *args[position + 1 :], **kwargs)

    def atomic_cas(self, pointers: Any, expected: Any, new: Any, *args: Any) -> Any:
        """It takes no mask, so a stray access goes to the decoy, and leaves that as it was."""
        generator, emit = self._generator, self._generator.emit
        allowed = generator.guard("write", pointers, None)
        decoy = emit.add(generator.parameter("stray"), DECOY)
        addresses = emit.call(tl.where, allowed, emit.wide(pointers), decoy)
        pointers = emit.semantic.cast(addresses, pointers.dtype)
        new = emit.call(tl.where, allowed, new, emit.semantic.cast(expected, new.dtype))
        return emit.semantic.atomic_cas(pointers, expected, new, *args)
