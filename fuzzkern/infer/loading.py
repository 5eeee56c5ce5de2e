"""What a recorded harness calls to get at the program's functions and objects."""

from __future__ import annotations

import ast
import dis
import os
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from fuzzkern.fuzzer.builtin_engine import nested_code

_BINDING = (ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign, ast.Try)


def rebuilt(kind: type, /, **attributes: Any) -> Any:
    """An object, such as a module, with these attributes. Its `__init__` is not called."""
    import torch

    made: Any = object.__new__(kind)
    if isinstance(made, torch.nn.Module):
        torch.nn.Module.__init__(made)
    for name, value in attributes.items():
        is_child = isinstance(made, torch.nn.Module) and isinstance(value, torch.nn.Module)
        (made._modules if is_child else vars(made))[name] = value
    return made


def definitions(script: str | os.PathLike[str], *names: str) -> ModuleType:
    """Runs a script's imports and what defines these names, but not the program in it."""
    path = Path(script).resolve()
    statements = ast.parse(path.read_bytes(), str(path)).body
    codes = {s: compile(ast.Module([s], []), str(path), "exec") for s in statements}
    needed, kept = set(names), set[ast.stmt]()
    while more := [s for s in statements if s not in kept and _is_needed(s, codes[s], needed)]:
        kept.update(more)
        needed.update(name for statement in more for name in globals_used(codes[statement]))
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    name = f"fuzzkern_script_{path.stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    body = [statement for statement in statements if statement in kept]
    exec(compile(ast.Module(body, []), str(path), "exec", dont_inherit=True), vars(module))
    return module


def globals_used(code: CodeType) -> set[str]:
    instructions = (each for inner in nested_code(code) for each in dis.get_instructions(inner))
    return {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _is_needed(statement: ast.stmt, code: CodeType, needed: set[str]) -> bool:
    text = ast.unparse(statement)
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return True
    if text.startswith(("os.environ", "sys.path", *(f"{name}.register_" for name in needed))):
        return True
    if text.startswith(tuple(f"@{name}.register_" for name in needed)):
        return True
    stored = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_NAME"}
    return isinstance(statement, _BINDING) and bool(stored & needed)
