"""A Python file as top-level statements: the names that each binds and uses, and its text."""

from __future__ import annotations

import ast
import itertools
import linecache
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
Edits = dict[tuple[int, int], str]
"""Ranges of a file's bytes, each with the text that replaces it."""


class CannotStandAlone(Exception):
    """Says why no script can show a finding without fuzzkern."""


class SourceFile:
    """A module that has been imported, with its source."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.namespace, self.file, self.name = (
            namespace,
            namespace["__file__"],
            namespace["__name__"],
        )
        linecache.checkcache(self.file)
        lines = [line.encode() for line in linecache.getlines(self.file)]
        self._bytes, self._starts = b"".join(lines), [0, *itertools.accumulate(map(len, lines))]
        self.tree = ast.parse(self._bytes.decode())
        self.binders: dict[str, list[ast.stmt]] = {}
        for statement in self.tree.body:
            for name in () if is_main_guard(statement) else bound_by(statement):
                self.binders.setdefault(name, []).append(statement)
        self.parents = {
            child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)
        }

    def span(self, node: Any) -> tuple[int, int]:
        """The node's bytes. A definition's begin at its first decorator."""
        first = min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", ()))])
        start = self._starts[first - 1] + node.col_offset
        return start, self._starts[node.end_lineno - 1] + node.end_col_offset

    def line_span(self, node: Any) -> tuple[int, int]:
        return self._starts[node.lineno - 1], self._starts[node.end_lineno]

    def name_span(self, definition: Any) -> tuple[int, int]:
        """Where the name follows `def` or `class`."""
        keyword = self._starts[definition.lineno - 1] + definition.col_offset
        start = self._bytes.index(b" " + definition.name.encode(), keyword + 3) + 1
        return start, start + len(definition.name.encode())

    def text(self, node: Any, edits: Edits | None = None) -> str:
        """The node as written, comments included. Of two edits that overlap, the outer counts."""
        (at, end), parts = self.span(node), []
        rest = self._bytes[end : self._starts[node.end_lineno]].rstrip()
        end += len(rest) if isinstance(node, ast.stmt) and rest.lstrip()[:1] == b"#" else 0
        for (start, stop), new in sorted((edits or {}).items(), key=lambda e: (e[0][0], -e[0][1])):
            if at <= start < end:
                parts += [self._bytes[at:start].decode(), new]
                at = stop
        return "".join([*parts, self._bytes[at:end].decode()])

    def without_annotations(self, statement: ast.stmt) -> Edits:
        """Edits that take the types out of signatures, and out of the statement's own target."""
        edits = {}
        for node in ast.walk(statement):
            if isinstance(node, ast.arg) and node.annotation:
                start, stop = self.span(node)
                has_default = self._bytes.startswith(b" = ", stop)
                edits[start + len(node.arg), stop + 3 * has_default] = "=" * has_default
            elif isinstance(node, FUNCTIONS) and node.returns:
                start, stop = self.span(node.returns)
                edits[start - len(" -> "), stop] = ""
            elif isinstance(node, ast.AnnAssign) and node.value:
                edits[self.span(node.target)[1], self.span(node.annotation)[1]] = ""
        return edits

    def where(self, node: Any) -> str:
        return f"{self.file}:{node.lineno}"


def is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__ == '__main__'" in ast.unparse(statement.test)


def bound_by(node: ast.AST) -> Iterator[str]:
    """The names that a statement binds in the scope that holds it."""
    if isinstance(node, DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif not isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
        if isinstance(node, ast.ExceptHandler) and node.name:
            yield node.name
        for child in ast.iter_child_nodes(node):
            yield from bound_by(child)


def outer_names(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    """Each mention, within the node, of a name that belongs to the scope round it."""
    inside: Iterable[ast.AST] = ()
    inner: set[str] = set()
    if isinstance(node, ast.Name) and node.id not in local:
        yield node
    elif isinstance(node, (*FUNCTIONS, ast.Lambda)):
        inside = node.body if isinstance(node.body, list) else [node.body]
        inner = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
        inner |= {name for statement in inside for name in bound_by(statement)}
        inner -= {n for part in ast.walk(node) if isinstance(part, ast.Global) for n in part.names}
    elif isinstance(node, ast.ClassDef):  # Its methods do not see its attributes.
        inside = [part for part in node.body if not isinstance(part, FUNCTIONS)]
        inner = {name for statement in node.body for name in bound_by(statement)}
        for name in (name for part in inside for name in outer_names(part, local)):
            if name.id in inner and isinstance(name.ctx, ast.Load):
                yield name  # As in `block = block`.
    elif isinstance(node, _COMPREHENSIONS):
        yield from outer_names(node.generators[0].iter, local)
        inside = [*ast.iter_child_nodes(node)]
        inner = {name for loop in node.generators for name in bound_by(loop.target)}
    for child in ast.iter_child_nodes(node):
        yield from outer_names(child, local | inner if child in inside else local)
