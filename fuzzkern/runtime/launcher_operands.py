"""Makes a launcher's Python functions note the operands of their comparisons in the trace.

atheris can trace comparisons too, but it keeps every compared tensor alive, and it does not see the
arithmetic before them. Here only numbers are kept.
"""

from __future__ import annotations

import ast
import linecache
import sys
import warnings
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

import torch

from fuzzkern.fuzzer.builtin_engine import nested_code
from fuzzkern.model.formulas import UNKNOWN, Formulas, Row, Values, named, number_for
from fuzzkern.runtime import torch_compile
from fuzzkern.runtime.backend import probed_trace
from fuzzkern.runtime.formula_reader import read_formulas

_MOST_TURNS = 8
"""Places that call one function and are told apart. Of each, only the latest call is kept."""
_PLACEHOLDER = "fuzzkern's recorder "


class _Recorder:
    """A constant of one function's code, which calls it."""

    formulas: Formulas
    _values: Values | None = None

    def prepare(self, formulas: Formulas) -> None:
        tested: set[int] = set()
        for index, node in reversed(list(enumerate(formulas.nodes))):
            if node.op == "test" or (index in tested and node.op != "count"):
                tested.update(node.args, [index])
        self.formulas, self._tested = formulas, tested
        self._turns: dict[object, int] = {}
        items = ((index, node) for index, node in enumerate(formulas.nodes) if node.op == "item")
        self._items = {index: formulas.nodes[node.args[0]].about for index, node in items}

    def enter(self) -> None:
        if (trace := probed_trace()) is None:
            self._values = None
            return
        caller = sys._getframe(1).f_back
        place = caller and (caller.f_code.co_filename, caller.f_lineno, caller.f_lasti)
        if place not in self._turns and len(self._turns) < _MOST_TURNS:
            self._turns[place] = len(self._turns)
        row = Row(self.formulas, "", self._turns.get(place, _MOST_TURNS))
        self._values = trace.operands[row] = [None] * len(self.formulas.nodes)

    def note(self, index: int, value: Any) -> Any:
        if (values := self._values) is not None:
            if isinstance(value, tuple) and (at := self._items.get(index)) is not None:
                values[index] = number_for(value[at]) if at < len(value) else UNKNOWN
            elif type(value) is torch.Tensor:
                values[index] = _element(value) if index in self._tested else UNKNOWN
            elif type(value) is torch.dtype:
                values[index] = named(str(value).removeprefix("torch."))
            else:
                values[index] = number_for(value)
        return value


def _element(tensor: torch.Tensor) -> float:
    """Reading it waits for the device, as the branch that depends on it will."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        try:
            return number_for(tensor.item()) if tensor.numel() == 1 else UNKNOWN
        except RuntimeError:  # It has no data, or the device is lost, as its user will find.
            return UNKNOWN


def note_operands(functions: Iterable[FunctionType]) -> None:
    """Replaces their code. A function whose file does not compile to its code is left as it is."""
    by_file: dict[str, list[FunctionType]] = {}
    for function in torch_compile.instrumentable(functions):
        by_file.setdefault(function.__code__.co_filename, []).append(function)
    for file, found in by_file.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                changed = _recompiled(file, [function.__code__ for function in found])
        except (SyntaxError, ValueError, RecursionError):
            continue
        for function in found:
            function.__code__ = changed.get(_key(function.__code__), function.__code__)


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_qualname, code.co_firstlineno


def _recompiled(file: str, codes: list[CodeType]) -> dict[tuple[str, int], CodeType]:
    """The whole file is compiled, so that closures and private names mean what they did."""
    tree = ast.parse("".join(linecache.getlines(file)))
    written = {_key(code): code for code in nested_code(_compile(tree, file))}
    wanted = {
        (code.co_name, code.co_firstlineno): code
        for code in codes
        if (same := written.get(_key(code))) and _behaviour(same) == _behaviour(code)
    }
    recorders: dict[str, _Recorder] = {}
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            line = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            if code := wanted.get((node.name, line)):
                name = f"{_PLACEHOLDER}{len(recorders)}"
                recorders[name] = _instrument(node, code.co_qualname, name)
                continue
        pending += ast.iter_child_nodes(node)
    module = _with_recorders(_compile(ast.fix_missing_locations(tree), file), recorders)
    closures = {_key(code): code.co_freevars for code in wanted.values()}
    return {_key(c): c for c in nested_code(module) if closures.get(_key(c)) == c.co_freevars}


def _compile(tree: ast.Module, file: str) -> CodeType:
    return compile(tree, file, "exec", dont_inherit=True)


def _behaviour(code: CodeType) -> list[Any]:
    return [
        (each.co_code, each.co_names, [c for c in each.co_consts if not isinstance(c, CodeType)])
        for each in nested_code(code)
    ]


def _instrument(definition: ast.FunctionDef, name: str, placeholder: str) -> _Recorder:
    def method(attribute: str, *args: ast.expr) -> ast.expr:
        return ast.Call(
            ast.Attribute(ast.Constant(placeholder), attribute, ast.Load()), [*args], []
        )

    def note(value: ast.expr, index: int) -> ast.expr:
        return method("note", ast.Constant(index), value)

    recorder, first = _Recorder(), definition.body[0]
    has_text = ast.get_docstring(definition) is not None
    recorder.prepare(read_formulas(definition, name, note, is_kernel=False))
    if recorder.formulas.nodes:
        definition.body.insert(has_text, ast.copy_location(ast.Expr(method("enter")), first))
    return recorder


def _with_recorders(code: CodeType, recorders: dict[str, _Recorder]) -> CodeType:
    def replaced(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _with_recorders(constant, recorders)
        return recorders.get(constant, constant) if type(constant) is str else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))
