"""Writes source that gives a script the objects of a declaration: its functions and constants."""

from __future__ import annotations

import ast
import enum
import functools
import math
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from fuzzkern.harness.calling import declared
from fuzzkern.harness.target import Target
from fuzzkern.standalone.bundle import Bundle, is_absolute_path
from fuzzkern.standalone.source import (
    DEFINITIONS,
    FUNCTIONS,
    CannotStandAlone,
    SourceFile,
)
from fuzzkern.synth.module_call import call_module

_WIDEST = 84


class Expressions:
    def __init__(self, bundle: Bundle, target: Target) -> None:
        self._bundle, self._target = bundle, target
        self._made: dict[int, str] = {}
        self.definitions: list[str] = []
        """Statements that the expressions need, to go after the bundle's code."""

    def of(self, value: Any, label: str = "function") -> str:
        """An expression for the value. `label` names it if it has no name of its own."""
        for way in (self._literal, self._global, self._declared, self._composite, self._imported):
            if (text := self._made.get(id(value)) or way(value, label)) is not None:
                return text
        raise CannotStandAlone(
            f"the harness's {label} is a {type(value).__name__} that cannot be written as source;"
            " give it a name at the top level of the harness"
        )

    def _literal(self, value: Any, label: str) -> str | None:
        if is_absolute_path(value):
            return self._bundle.path(value)
        if type(value) is float and not math.isfinite(value):
            return f"float({str(value)!r})"
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        is_plain = type(value) in (type(None), bool, int, float, str, bytes, torch.dtype)
        return repr(value) if is_plain else None

    def _global(self, value: Any, label: str) -> str | None:
        """By a name in the harness or in the function's own file, or in a module that they name."""
        homes = [self._bundle.harness.source.namespace, getattr(value, "__globals__", {})]
        homes += [vars(sys.modules.get(getattr(value, "__module__", None) or "", object))]
        for namespace in filter(self._bundle.is_copied, homes):
            source = self._bundle.source(namespace)
            for name, binders in source.binders.items():
                found = namespace.get(name)
                if isinstance(found, Target) and isinstance(binders[-1], DEFINITIONS):
                    found = declared(found.kernel)
                if found is value:
                    return self._bundle.name(namespace, name)
            member = getattr(value, "__name__", "")
            for name in source.binders:
                holder = namespace.get(name)
                if isinstance(holder, ModuleType) and vars(holder).get(member, self) is value:
                    if self._bundle.is_copied(vars(holder)):
                        return self._bundle.name(vars(holder), member)
                    return f"{self._bundle.name(namespace, name)}.{member}"
        return None

    def _composite(self, value: Any, label: str) -> str | None:
        if type(value) in (list, tuple):
            items = ", ".join(self.of(item, label) for item in value)
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        if type(value) is dict:
            pairs = (f"{self.of(key)}: {self.of(item, label)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, functools.partial):
            arguments = [self.of(item, f"{label}_part") for item in (value.func, *value.args)]
            arguments += [f"{key}={self.of(item, key)}" for key, item in value.keywords.items()]
            return call_text(f"{self._bundle.library('functools')}.partial", arguments)
        if isinstance(value, MethodType):
            return f"{self.of(value.__self__, label)}.{value.__name__}"
        if isinstance(value, enum.Enum):
            return f"{self.of(type(value), label)}.{value.name}"
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return f"torch.ops.{value}"
        if isinstance(value, FunctionType) and self._bundle.is_copied(value.__globals__):
            return self._nested(value, label)
        return None

    def _imported(self, value: Any, label: str) -> str | None:
        if isinstance(value, ModuleType) and not value.__name__.startswith("fuzzkern"):
            return self._bundle.library(value.__name__)
        home, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
        if home == "builtins":
            return name if isinstance(value, type) else None
        module = sys.modules.get(home)
        if home.startswith("fuzzkern") or getattr(module, name, None) is not value:
            return None
        if self._bundle.is_copied(vars(module)):
            return self._bundle.name(vars(module), name)
        new = self._bundle.claim(name, f"{home}.{name}")
        self._bundle.libraries.add(home.partition(".")[0])
        # After the harness's code, which may be what makes the module importable.
        self.definitions.append(f"from {home} import {name}" + f" as {new}" * (new != name))
        self._made[id(value)] = new
        return new

    def _declared(self, value: Any, label: str) -> str | None:
        """As the declaration writes it, such as `reference=nn.GELU()`."""
        source = self._bundle.harness.source
        is_as_written = label == "reference" and value is declared(self._target.reference)
        if not is_as_written or getattr(value, "func", None) is call_module:
            return None
        for call in ast.walk(source.tree):
            if isinstance(call, ast.Call) and call.lineno == self._target.line:
                for keyword in (each for each in call.keywords if each.arg == label):
                    if _is_at_top_level(source, call):
                        text = self._bundle.copy(source, keyword.value, {}, {})
                        self._made[id(value)] = name = self._bundle.claim(label)
                        self.definitions.append(f"{name} = {text}")
                        return name
        return None

    def _nested(self, function: FunctionType, label: str) -> str | None:
        """Defines a lambda or an inner function at the top level, after the values it captured."""
        source = self._bundle.source(function.__globals__)
        if (node := _node_of(source, function.__code__)) is None:
            return None
        is_lambda = isinstance(node, ast.Lambda)
        self._made[id(function)] = name = self._bundle.claim(label if is_lambda else node.name)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        captured = {key: self.named(cell.cell_contents, key) for key, cell in cells}
        edits = {source.span(at): self.of(value) for at, value in _defaults(node, function)}
        if not is_lambda:
            edits[source.name_span(node)] = name
            for decorator in node.decorator_list:  # This object is what they were given.
                start, stop = source.line_span(decorator)
                edits[start + node.col_offset, stop + node.col_offset] = ""
        text = self._bundle.copy(source, node, edits, captured)
        if is_lambda:
            text = f"{name} = ({text})" if "\n" in text else f"{name} = {text}"
        self.definitions.append(
            text if is_lambda else textwrap.dedent(" " * node.col_offset + text)
        )
        return name

    def named(self, value: Any, label: str) -> str:
        """As `of`, but a longer expression gets a definition of its own."""
        if re.fullmatch(r"[^\W\d][\w.]*", text := self.of(value, label)):
            return text
        self._made[id(value)] = name = self._bundle.claim(label)
        self.definitions.append(f"{name} = {text}")
        return name


def call_text(function: str, arguments: list[str]) -> str:
    """A call, with a line for each argument if it is long."""
    if len(text := f"{function}({', '.join(arguments)})") <= _WIDEST:
        return text
    return "\n    ".join([f"{function}(", *(f"{each}," for each in arguments)]) + "\n)"


def _is_at_top_level(source: SourceFile, node: ast.AST) -> bool:
    """Whether the node runs once, outside any function or loop."""
    while not isinstance(node, ast.stmt):
        if isinstance(node := source.parents[node], ast.Lambda | ast.ListComp | ast.GeneratorExp):
            return False
    return source.parents[node] is source.tree


def _defaults(node: Any, function: FunctionType) -> Iterator[tuple[ast.expr, Any]]:
    yield from zip(node.args.defaults, function.__defaults__ or (), strict=False)
    values: Mapping[str, Any] = function.__kwdefaults__ or {}
    for parameter, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
        if default is not None:
            yield default, values[parameter.arg]


def _node_of(source: SourceFile, code: CodeType) -> Any:
    """The `def` or `lambda` that the code was compiled from, or None."""
    starts = [(line, at) for line, _, at, end in code.co_positions() if line and (at or end)]

    def is_it(node: Any) -> bool:
        if isinstance(node, FUNCTIONS):
            first = min(each.lineno for each in (node, *node.decorator_list))
            return (node.name, first) == (code.co_name, code.co_firstlineno)
        if not isinstance(node, ast.Lambda) or code.co_name != "<lambda>":
            return False
        low, high = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        return node.lineno == code.co_firstlineno and all(low <= at <= high for at in starts)

    found = [node for node in ast.walk(source.tree) if is_it(node)]
    return found[-1] if found else None
