"""Loads definitions from a library's source folder, unchanged, without importing the library.

Only the top-level statements that a name needs are run. Imports among the library's own files are
followed in the same way, so its compiled extensions and other dependencies need not be installed.
"""

import ast
import builtins
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

_DEFINITIONS = ast.FunctionDef | ast.ClassDef


class SourceFolder:
    """The Python files under `root`. An installed copy of the library is left alone."""

    def __init__(self, root: Path, packages: Iterable[str]) -> None:
        """`packages` names the top-level packages that are read from the folder."""
        self.root, self._packages = root, set(packages)
        self._modules: dict[str, _PartialModule] = {}
        self.files: set[Path] = set()
        """The files that have been read."""

    def load(self, module: str, name: str) -> Any:
        """What `from MODULE import NAME` would give."""
        return self.module(module).define(name)

    def replace(self, module: str, **values: object) -> None:
        """Gives names of a module these values, in place of their definitions."""
        vars(self.module(module)).update(values)

    def method(self, module: str, owner: str, name: str) -> Callable[..., Any]:
        """One method as a plain function, without the rest of its class."""
        partial = self.module(module)
        classes = (s for s in partial.statements if isinstance(s, ast.ClassDef) and s.name == owner)
        for statement in (member for found in classes for member in found.body):
            if isinstance(statement, ast.FunctionDef) and statement.name == name:
                return partial.function(statement)
        raise ImportError(f"{partial.__file__} does not define {owner}.{name}")

    def lines(self, module: str, first: int, last: int, parameters: str) -> Callable[..., None]:
        """The statements of a function that lie in these lines, as a function of `parameters`."""
        partial = self.module(module)
        functions = (s for s in partial.statements if isinstance(s, ast.FunctionDef))
        body = [s for function in functions for s in function.body if first <= s.lineno <= last]
        if not body or (body[0].lineno, body[-1].end_lineno) != (first, last):
            raise ImportError(f"{partial.__file__}: lines {first} to {last} are not statements")
        definition: Any = ast.parse("\n" * (first - 1) + f"def lines({parameters}): pass").body[0]
        definition.body = body
        return partial.function(definition)

    def module(self, name: str) -> "_PartialModule":
        if name not in self._modules:
            module = self._modules[name] = _PartialModule(self, name)
            sys.modules[module.__name__] = module  # Dataclasses look their module up there.
        return self._modules[name]

    def has_module(self, name: str) -> bool:
        path = self.root.joinpath(*name.split("."))
        is_replaced = any(f"{known}.".startswith(f"{name}.") for known in self._modules)
        return is_replaced or path.is_dir() or path.with_suffix(".py").is_file()

    def import_hook(
        self, name: str, scope: Any = None, _: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """`__import__` for the library's code."""
        if level:
            name = ".".join(filter(None, [scope["__package__"].rsplit(".", level - 1)[0], name]))
        package = name.partition(".")[0]
        if package not in self._packages:
            return builtins.__import__(name, scope, None, fromlist)
        module = self.module(name if fromlist else package)
        for wanted in fromlist or ():
            module.define(wanted)
        return module


class _PartialModule(ModuleType):
    """A module that runs the statements behind a name when that name is first asked for."""

    def __init__(self, folder: SourceFolder, name: str) -> None:
        super().__init__("fuzzkern_source_" + name.replace(".", "_"))
        path = folder.root.joinpath(*name.split("."))
        self._folder, self._name = folder, name
        self._run: set[ast.stmt] = set()
        self.__file__: str = str(path / "__init__.py" if path.is_dir() else path.with_suffix(".py"))
        self.__package__ = name if path.is_dir() else name.rpartition(".")[0]
        self.__builtins__ = vars(builtins) | {"__import__": folder.import_hook}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        try:
            return self.define(name)
        except ImportError as error:
            raise AttributeError(str(error)) from error

    def define(self, name: str) -> Any:
        if name not in vars(self) and self._folder.has_module(f"{self._name}.{name}"):
            return self._folder.module(f"{self._name}.{name}")
        self._run_statements_for([name])
        if name not in vars(self):
            raise ImportError(f"{self.__file__} does not define {name}")
        return vars(self)[name]

    def function(self, definition: ast.FunctionDef) -> Callable[..., Any]:
        """Makes a function that sees the module's names, and is not one of them."""
        self._run_statements_for(_names_used(definition))
        made: dict[str, Any] = {}
        exec(compile(ast.Module([definition], []), self.__file__, "exec"), vars(self), made)
        return made[definition.name]

    @cached_property
    def statements(self) -> list[ast.stmt]:
        """The file's top-level statements, with one for each imported name."""
        path = Path(self.__file__)
        if not path.is_file():
            raise ImportError(f"{path} is missing")
        self._folder.files.add(path)
        body = ast.parse(path.read_bytes(), self.__file__).body
        return [single for statement in body for single in _split_import(statement)]

    def _run_statements_for(self, names: Iterable[str]) -> None:
        needed: set[ast.stmt] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            for statement in () if name in vars(self) else self._binding.get(name, ()):
                if statement not in needed and statement not in self._run:
                    needed.add(statement)
                    pending += _names_used(statement)
        if needed:
            self._run |= needed
            body = [s for s in self.statements if s in needed or _is_future_import(s)]
            exec(compile(ast.Module(body, []), self.__file__, "exec"), vars(self))

    @cached_property
    def _binding(self) -> Mapping[str, list[ast.stmt]]:
        binding: dict[str, list[ast.stmt]] = {}
        for statement in self.statements:
            for name in _names_bound(statement):
                binding.setdefault(name, []).append(statement)
        return binding


def _split_import(statement: ast.stmt) -> Iterator[ast.stmt]:
    if isinstance(statement, ast.ImportFrom):
        for alias in statement.names:
            single = ast.ImportFrom(statement.module, [alias], statement.level)
            yield ast.copy_location(single, statement)
    else:
        yield statement


def _is_future_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _names_used(node: ast.AST) -> list[str]:
    return [inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)]


def _names_bound(node: ast.AST) -> Iterator[str]:
    """The module-level names that a statement may set."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _names_bound(child)
