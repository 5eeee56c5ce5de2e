"""Chooses the statements of a copied file that no name leads to, but that the copy relies on.

They set options of torch, fill tables, load extensions and register `torch.library` operators.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator

from fuzzkern.harness.target import Target
from fuzzkern.standalone.source import (
    DEFINITIONS,
    IMPORTS,
    SourceFile,
    bound_by,
    is_main_guard,
    outer_names,
)

_USES_OPERATORS = re.compile(r"\.ops\.|custom_op|triton_op")
_REGISTERS = re.compile(r"\blibrary\.|\bLibrary\(|_op\(|register_|\.impl\(|load_(inline|library)")
_OPERATOR = re.compile(r"""['"]\w+::(\w+)""")


def is_needed(source: SourceFile, statement: ast.stmt, kept: Collection[str], code: str) -> bool:
    """`kept` has the file's names that are copied so far, and `code` is all that is copied."""
    names = [*bound_by(statement)]
    if is_main_guard(statement) or isinstance(statement, IMPORTS):
        return False
    parts = statement.decorator_list if isinstance(statement, DEFINITIONS) else [statement]
    text = " ".join(map(ast.unparse, parts))
    reached = {name for part in parts for name in _reached(source, part, set())}
    if any(_is_fuzzkerns(source.namespace.get(name)) for name in (*names, *reached)):
        return False
    if _REGISTERS.search(text) and _USES_OPERATORS.search(code):
        return all(re.search(rf"\b{name}\b", code) for name in _OPERATOR.findall(text))
    used = {name.id for part in parts for name in outer_names(part)} - set(names)
    own = {name for name in used if not all(map(_only_imports, source.binders.get(name, ())))}
    if isinstance(statement, DEFINITIONS):
        return any(name in kept and f"{name}." in text for name in own)
    if isinstance(statement, ast.Expr) and not isinstance(statement.value, ast.Call):
        return False
    if (names and not isinstance(statement, ast.For | ast.If | ast.With)) or "print(" in text:
        return False
    if "sys.path" in text:  # A folder beside the harness is not beside the script.
        return "__file__" not in reached
    is_setting = not names and any(isinstance(n, ast.Attribute) for n in ast.walk(statement))
    return not own.isdisjoint(kept) or (is_setting and all(map(str.isupper, own)))


def _reached(source: SourceFile, node: ast.AST, seen: set[str]) -> Iterator[str]:
    """The file's names that the node uses, directly or through others."""
    for name in {each.id for each in outer_names(node)} - seen:
        seen.add(name)
        yield name
        for statement in source.binders.get(name, ()):
            yield from _reached(source, statement, seen)


def _only_imports(statement: ast.stmt) -> bool:
    return isinstance(statement, IMPORTS)


def _is_fuzzkerns(value: object) -> bool:
    return isinstance(value, Target) or getattr(value, "__name__", None) == "fuzzkern"
