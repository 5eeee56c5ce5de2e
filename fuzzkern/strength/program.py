"""The syntax of a target's Triton functions, and which expressions feed which."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fuzzkern.model.kernel_source import KernelSource


@dataclass(frozen=True)
class Access:
    """A call of `tl.load`, `tl.store` or an atomic."""

    call: ast.Call
    operation: str
    pointer: ast.expr
    mask: ast.expr | None

    @property
    def reads(self) -> bool:
        return not self.operation.endswith("store")

    @property
    def writes(self) -> bool:
        return not self.operation.endswith("load")


def called(node: ast.AST) -> str:
    """The last part of a called function's name; empty for any other node."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    if position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def names_in(node: ast.AST) -> list[str]:
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]


class Program:
    """Data flow is followed by name, with no regard to order, so it errs towards more."""

    def __init__(self, sources: Iterable[KernelSource]) -> None:
        self.sources = {source.key: source for source in sources}
        self.trees = {key: source.parse() for key, source in self.sources.items()}
        self.owner: dict[ast.AST, str] = {}
        """The key of each node's function."""
        self.parent: dict[ast.AST, ast.AST] = {}
        self.uses: dict[str, list[ast.expr]] = defaultdict(list)
        """By key: the places at which other functions name the function."""
        self._writers: dict[tuple[str, str], list[ast.stmt]] = defaultdict(list)
        self._locals: dict[str, set[str]] = {}
        for key, tree in self.trees.items():
            self._read(key, tree)
        self.accesses = {node: a for node in self.nodes() if (a := self._access(node))}

    def nodes(self, key: str | None = None) -> Iterator[ast.AST]:
        """Those in the body of one function, or of all."""
        for tree in self.trees.values() if key is None else [self.trees[key]]:
            for statement in tree.body:
                yield from ast.walk(statement)

    def parameters(self, key: str) -> list[ast.arg]:
        arguments = self.trees[key].args
        return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Innermost first, up to the function's definition."""
        while node in self.parent:
            yield (node := self.parent[node])

    def writers(self, name: ast.Name) -> list[ast.stmt]:
        """The assignments and `for` loops of its function that give the name a value."""
        return self._writers.get((self.owner[name], name.id), [])

    def is_local(self, node: ast.AST) -> bool:
        """Whether it is a value of the kernel's, and not a module such as `tl`."""
        while isinstance(node, ast.Attribute):
            node = node.value
        return not isinstance(node, ast.Name) or node.id in self._locals[self.owner[node]]

    def feeders(self, node: ast.AST) -> Iterator[ast.AST]:
        """Where a node's value comes from, besides its own children."""
        key = self.owner[node]
        if isinstance(node, ast.Name | ast.Attribute):
            if (callee := self.sources[key].callees.get(ast.unparse(node))) in self.trees:
                yield from (part for part in self.nodes(callee) if isinstance(part, ast.Return))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield from (w.iter if isinstance(w, ast.For) else w for w in self.writers(node))
            yield from self._passed_for(key, node.id)

    def slice(self, seeds: Iterable[ast.AST], exact: bool = False) -> set[ast.AST]:
        """The seeds and all that they are computed from, back to the accesses that read memory.

        If `exact`, a helper's argument counts only if the helper computes its result from it.
        """
        found, stack = set[ast.AST](), list(seeds)
        while stack:
            if (node := stack.pop()) not in found and node in self.owner:
                found.add(node)
                callees = self.sources[self.owner[node]].callees
                if exact and isinstance(node, ast.Call) and ast.unparse(node.func) in callees:
                    stack.append(node.func)
                elif node not in self.accesses:
                    stack += (*ast.iter_child_nodes(node), *self.feeders(node))
        return found

    def _passed_for(self, key: str, parameter: str) -> Iterator[ast.AST]:
        names = [each.arg for each in self.parameters(key)]
        for use in self.uses[key] if parameter in names else ():
            call = self.parent[use]
            is_plain = isinstance(call, ast.Call) and call.func is use
            if not is_plain or any(isinstance(a, ast.Starred) for a in getattr(call, "args", ())):
                yield call  # As a reduction's combiner, say, which gets any of the arguments.
            elif isinstance(call, ast.Call):
                yield from filter(None, [argument(call, names.index(parameter), parameter)])

    def _read(self, key: str, tree: ast.FunctionDef) -> None:
        self._locals[key] = {parameter.arg for parameter in self.parameters(key)}
        for node in ast.walk(tree):
            # Python shares one object among all uses of an operator or a context.
            children = (c for c in ast.iter_child_nodes(node) if c._fields or c._attributes)
            for child in children:
                self.parent[child], self.owner[child] = node, key
        for node in self.nodes(key):
            if isinstance(node, ast.Name | ast.Attribute):
                if callee := self.sources[key].callees.get(ast.unparse(node)):
                    self.uses[callee].append(node)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                statement = next(a for a in self.ancestors(node) if isinstance(a, ast.stmt))
                self._writers[key, node.id].append(statement)
                self._locals[key].add(node.id)

    def _access(self, node: ast.AST) -> Access | None:
        operation = called(node)
        is_access = operation in ("load", "store") or operation.startswith("atomic_")
        if not (is_access and isinstance(node, ast.Call)):
            return None
        if ast.unparse(node.func) in self.sources[self.owner[node]].callees:
            return None
        if isinstance(node.func, ast.Attribute) and self.is_local(node.func.value):
            return Access(node, operation, node.func.value, argument(node, len(node.args), "mask"))
        pointer = argument(node, 0, "pointer")
        mask = argument(node, 1 if operation.endswith("load") else 2, "mask")
        if operation == "atomic_cas" or ast.unparse(mask or ast.Constant(None)) in ("None", "True"):
            mask = None
        return Access(node, operation, pointer, mask) if pointer else None
