"""Loads named definitions from a library's file, unchanged, without importing the library."""

import __future__

import ast
import sys

_IMPORTABLE = {"torch", "numpy", "einops", *sys.stdlib_module_names}


def load(path, name, **given):
    """`name`, with the top-level statements that it needs. `given` stands in for the names that
    the file takes from its own library."""
    statements = ast.parse(path.read_text(), str(path)).body
    by_name = {bound: statement for statement in statements for bound in _bound(statement)}
    if name not in by_name:
        raise LookupError(f"{path} does not define {name}")
    needed, pending = set(), [name]
    while pending:
        statement = by_name.get(wanted := pending.pop())
        if wanted not in given and statement is not None and statement not in needed:
            needed.add(statement)
            pending += [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]
    module = ast.Module([statement for statement in statements if statement in needed], [])
    namespace = {"__name__": __name__, **given}
    exec(compile(module, str(path), "exec", __future__.annotations.compiler_flag), namespace)
    return namespace[name]


def _bound(statement):
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign):
        return [target.id for target in statement.targets if isinstance(target, ast.Name)]
    if isinstance(statement, ast.Import):
        names = (alias for alias in statement.names if _root(alias.name) in _IMPORTABLE)
        return [alias.asname or _root(alias.name) for alias in names]
    if isinstance(statement, ast.ImportFrom) and not statement.level:
        if _root(statement.module) in _IMPORTABLE:
            return [alias.asname or alias.name for alias in statement.names]
    return []


def _root(module):
    return module.partition(".")[0]
