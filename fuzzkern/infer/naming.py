"""Python source for the functions and constants of a recorded call, with the imports it needs."""

from __future__ import annotations

import ast
import enum
import inspect
import keyword
import math
import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef

from fuzzkern.errors import UsageError
from fuzzkern.infer.arguments import Slot, filled
from fuzzkern.infer.loading import globals_used, rebuilt
from fuzzkern.infer.watching import OPERATORS


@dataclass(frozen=True)
class Instance(Slot):
    """Stands for an object, such as a module, whose attributes may hold slots."""

    kind: type
    attributes: Mapping[str, Any]

    def value(self, values: Mapping[str, Any]) -> Any:
        return rebuilt(self.kind, **filled(dict(self.attributes), values))


class Namespace:
    """The top of a harness. Raises UsageError for what no source can stand for."""

    def __init__(self, folder: Path, taken: Collection[str] = ()) -> None:
        self._folder, self._taken = folder, {"fk", "torch", "sys", "Path", "HERE", *taken}
        self._roots: dict[str, None] = {}
        self._imports: dict[str, None] = {}
        self._scripts: dict[str, tuple[str, list[str]]] = {}
        self._statements: list[str] = []
        self._names: dict[int, str] = {id(torch): "torch"}

    def lines(self) -> list[str]:
        """All that the expressions so far need."""
        lines = ["import torch", "", "import fuzzkern as fk"]
        if self._roots or self._scripts:
            lines = ["import sys"] * bool(self._roots) + ["from pathlib import Path", "", *lines]
            lines += ["", "HERE = Path(__file__).resolve().parent"]
            lines += [f"sys.path.insert(0, str(HERE / {root!r}))" for root in self._roots]
        lines += ["", *sorted(self._imports)] * bool(self._imports)
        for file, (alias, names) in self._scripts.items():
            listed = ", ".join(map(repr, dict.fromkeys(names)))
            lines += ["", f"{alias} = definitions(HERE / {file!r}, {listed})"]
        return lines + [f"\n{statement}" for statement in self._statements]

    def unique(self, wanted: str) -> str:
        while wanted in self._taken:
            wanted += "_"
        self._taken.add(wanted)
        return wanted

    def arguments(
        self, args: Any, kwargs: Mapping[str, Any], slots: Mapping[str, str]
    ) -> list[str]:
        parts = [self.expression(value, slots) for value in args]
        for name, value in kwargs.items():
            is_plain, text = (
                name.isidentifier() and not keyword.iskeyword(name),
                self.expression(value, slots),
            )
            parts.append(f"{name}={text}" if is_plain else f"**{{{name!r}: {text}}}")
        return parts

    def expression(self, value: Any, slots: Mapping[str, str] | None = None) -> str:
        """`slots` has the source for each slot that is not simply its name."""
        slots = slots or {}
        if isinstance(value, Instance):
            arguments = self.arguments([value.kind], value.attributes, slots)
            return f"{self.expression(rebuilt)}({', '.join(arguments)})"
        if isinstance(value, Slot):
            return slots.get(value.name, value.name)
        if isinstance(value, enum.Enum):
            return f"{self.expression(type(value))}[{value.name!r}]"
        if type(value) is float and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype):
            return repr(value)
        if isinstance(value, torch.device):
            return slots.get("device", f"torch.device({str(value)!r})")
        if isinstance(value, dict):
            pairs = (self.arguments(pair, {}, slots) for pair in value.items())
            return "{" + ", ".join(map(": ".join, pairs)) + "}"
        if isinstance(value, list | tuple):
            items = ", ".join(self.arguments(value, {}, slots))
            if hasattr(value, "_fields"):
                return f"{self.expression(type(value))}({items})"
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if isinstance(value, MethodType) and isinstance(value.__self__, type):
            return f"{self.expression(value.__self__)}.{value.__name__}"
        if id(value) not in self._names:
            self._names[id(value)] = self._named(value)
        return self._names[id(value)]

    def _named(self, value: Any) -> str:
        if isinstance(value, ModuleType):
            self._find(value)
            alias = self.unique(value.__name__.rpartition(".")[2])
            self._imports[f"import {value.__name__} as {alias}"] = None
            return alias
        if isinstance(value, OPERATORS):
            return self._operator(value)
        named = getattr(value, "fn", value) if not isinstance(value, FunctionType | type) else value
        module = sys.modules.get(getattr(named, "__module__", None) or "")
        for path in (getattr(named, "__qualname__", ""), getattr(named, "__name__", "")):
            found: Any = module
            for part in path.split("."):
                found = getattr(found, part, None)
            if module and found is value:
                return self._member(module, path)
        if isinstance(value, FunctionType):
            return self._embedded(value)
        what = getattr(named, "__qualname__", None) or f"a {type(value).__name__}"
        raise UsageError(f"a harness cannot import {what}: it has no name at the top of a module")

    def _operator(self, operator: Any) -> str:
        operator = operator._opoverload if isinstance(operator, CustomOpDef) else operator
        name = getattr(operator, "overloadpacket", operator)._qualified_op_name
        if definition := OPDEFS.get(name):  # Importing it registers it.
            function = definition._init_fn
            if (
                vars(module := sys.modules[function.__module__]).get(function.__name__)
                is definition
            ):
                return self._member(module, function.__name__)
            self.expression(module)
        return f"torch.ops.{operator}"

    def _member(self, module: ModuleType, path: str) -> str:
        first, dot, rest = path.partition(".")
        if not self._find(module):
            file = os.path.relpath(vars(module)["__file__"], self._folder)
            self._imports["from fuzzkern.infer.loading import definitions"] = None
            alias, names = self._scripts.get(file) or (self.unique("script"), [])
            self._scripts[file] = alias, [*names, first]
            return f"{alias}.{path}"
        if (key := id(getattr(module, first))) not in self._names:
            self._names[key] = self.unique(first)
        alias = self._names[key]
        renamed = f" as {alias}" * (alias != first)
        self._imports[f"from {module.__name__} import {first}{renamed}"] = None
        return alias + dot + rest

    def _find(self, module: ModuleType) -> bool:
        """Lets the harness import the module. Returns False for a script, which it must not."""
        name, file = module.__name__, vars(module).get("__file__")
        if name == "__main__" and not (file and os.path.isfile(file)):
            raise UsageError("a harness cannot import from an interactive session; use a file")
        installed = name.partition(".")[0] in ("fuzzkern", "torch", *sys.stdlib_module_names)
        if not file or installed or {"site-packages", "dist-packages"} & {*Path(file).parts}:
            return name != "__main__"
        parts = Path(file).resolve().with_suffix("").parts
        parts, depth = parts[: len(parts) - (parts[-1] == "__init__")], name.count(".") + 1
        if name == "__main__" or ".".join(parts[-depth:]).partition(".cpython")[0] != name:
            return False
        if (root := os.path.relpath(Path(*parts[:-depth]), self._folder)) != ".":
            self._roots[root] = None
        return True

    def _embedded(self, function: FunctionType) -> str:
        """Copies a lambda or a local function into the harness, with the names that it uses."""
        code = function.__code__
        try:
            tree = ast.parse("".join(inspect.findsource(code)[0]))
        except (OSError, SyntaxError):
            tree = ast.parse("")
        nodes = [node for node in ast.walk(tree) if _is_source_of(node, function)]
        if len({ast.dump(node) for node in nodes}) != 1 or hasattr(function, "__wrapped__"):
            raise UsageError(
                f"a harness cannot import {function.__qualname__}; define it at the top of a file"
            )
        node: Any = nodes[0]
        name = self._names[id(function)] = self.unique(
            function.__name__.replace("<lambda>", "copied")
        )
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        known = function.__globals__ | {key: cell.cell_contents for key, cell in cells.items()}
        used = {*globals_used(code), *cells} & known.keys()
        sources = {key: self.expression(known[key]) for key in sorted(used)}
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name) and inner.id in sources:
                is_negative = sources[inner.id].startswith("-")
                inner.id = f"({sources[inner.id]})" if is_negative else sources[inner.id]
            elif isinstance(inner, ast.arg):
                inner.annotation = None
        node.args.defaults = [ast.Name(self.expression(x)) for x in function.__defaults__ or ()]
        if isinstance(node, ast.Lambda):
            self._statements.append(f"{name} = {ast.unparse(node)}")
        else:
            node.name, node.returns, node.decorator_list = name, None, []
            self._statements.append(f"\n{ast.unparse(node)}")
        return name


def _is_source_of(node: ast.AST, function: FunctionType) -> bool:
    code = function.__code__
    if not isinstance(node, ast.Lambda | ast.FunctionDef):
        return False
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    if first != code.co_firstlineno or getattr(node, "name", "<lambda>") != code.co_name:
        return False
    # One line may hold several lambdas.
    columns = {start for line, _, start, _ in code.co_positions() if line == first and start}
    return isinstance(node, ast.FunctionDef) or min(columns, default=0) in (0, node.body.col_offset)
