"""Gathers the code that a script needs from a harness and the modules beside it, as one file.

Only the statements that are needed are copied, as they were written. Libraries are imported.
"""

from __future__ import annotations

import ast
import importlib.util
import itertools
import linecache
import os
import re
import sys
import textwrap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from fuzzkern.harness.masked import masked
from fuzzkern.harness.target import Target
from fuzzkern.standalone import parts, side_effects
from fuzzkern.standalone.source import (
    DEFINITIONS,
    IMPORTS,
    CannotStandAlone,
    Edits,
    SourceFile,
    bound_by,
    outer_names,
)

_HELPERS = (
    "standalone.parts",
    "standalone.interpreter",
    "synth.module_call",
    "runtime.opcheck",
    "runtime.operator_calls",
)
_COPIED = ("glr", *_HELPERS)
"""The parts of fuzzkern that need only torch and Triton."""
_HOISTED = {*sys.stdlib_module_names, "torch", "triton", "numpy"}
"""Other libraries' imports stay where they are, since what precedes them may make them work."""


@dataclass(eq=False)
class _Section:
    """What is copied from one file."""

    source: SourceFile
    names: dict[str, str] = field(default_factory=dict)
    """The file's name for a thing, to the script's."""
    kept: dict[ast.stmt, str] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    """The names that other code uses."""
    needs: dict[_Section, None] = field(default_factory=dict)


class Bundle:
    def __init__(self, harness: Mapping[str, Any], reserved: Collection[str]) -> None:
        """`harness` is that module's namespace. The script keeps the `reserved` names to itself."""
        self._folder = Path(harness["__file__"]).parent
        self._sections: dict[int, _Section] = {}
        self._taken: dict[str, object] = dict.fromkeys(reserved)
        self.imports: set[str] = set()
        self.libraries: set[str] = set()
        self.paths: dict[str, str] = {}
        """Environment variables that stand for the absolute paths in the harness."""
        self.harness = self._section(harness)

    @property
    def postpones_annotations(self) -> bool:
        """Whether a copied file of the user's has `from __future__ import annotations`."""
        sources = (section.source for section in self._sections.values() if section.kept)
        return any("annotations" in s.binders and "fuzzkern." not in s.name for s in sources)

    def is_copied(self, namespace: Mapping[str, Any]) -> bool:
        """Whether a module's code goes into the script."""
        name, file = namespace.get("__name__", ""), namespace.get("__file__") or ""
        if id(namespace) in self._sections or not file.endswith(".py"):
            return id(namespace) in self._sections
        if name.partition(".")[0] == "fuzzkern":
            return name.removeprefix("fuzzkern.").startswith(_COPIED)
        return Path(file).parent == self._folder or _uses_fuzzkern(namespace)

    def source(self, namespace: Mapping[str, Any]) -> SourceFile:
        return self._section(namespace).source

    def name(self, namespace: Mapping[str, Any], name: str) -> str:
        """Copies or imports a global of a copied module. Returns the script's name for it."""
        section = self._section(namespace)
        section.exported.add(name)
        return self._need(section, name)

    def claim(self, wanted: str, owner: object = None) -> str:
        """A name that nothing else in the script has, unless it has the same `owner`."""
        for name in itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(2))):
            if name not in self._taken or (owner is not None and self._taken[name] == owner):
                break
        self._taken[name] = owner
        return name

    def library(self, module: str, member: str = "") -> str:
        """Imports a library's module, or a name from it. Returns an expression for that."""
        self.libraries.add(top := module.partition(".")[0])
        if top in _HOISTED and not member and self.claim(top, top) == top:
            self.imports.add(f"import {module}")
            return module
        name = self.claim(member or module.rpartition(".")[2], f"{module}.{member}".rstrip("."))
        statement = f"from {module} import {member}" if member else f"import {module}"
        self.imports.add(statement + f" as {name}" * (name != (member or module)))
        return name

    def copy(self, source: SourceFile, node: Any, edits: Edits, given: Mapping[str, str]) -> str:
        """The node's text in the script's names. Copies what it uses, except for those `given`."""
        section, edits = self._section(source.namespace), dict(edits)

        def is_removed(part: ast.AST) -> bool:
            return any(start <= source.span(part)[0] < stop for start, stop in edits)

        for name in [*outer_names(node)]:
            if not is_removed(name):
                whole, text = (
                    (name, given[name.id]) if name.id in given else self._use(section, name)
                )
                if text != ast.unparse(whole):
                    edits[source.span(whole)] = text
        for part in ast.walk(node):
            if isinstance(part, ast.Constant) and is_absolute_path(part.value):
                if not (isinstance(source.parents[part], ast.JoinedStr) or is_removed(part)):
                    edits[source.span(part)] = self.path(str(part.value))
        return source.text(node, edits)

    def path(self, path: str) -> str:
        """An expression that reads the path from an environment variable."""
        label = re.sub(r"\W", "_", Path(path).name).upper()
        variable = next((name for name, known in self.paths.items() if known == path), None)
        variable = variable or self.claim(f"PATH_OF_{label}")
        self.paths[variable] = path
        return f"{self.library('os')}.environ.get({variable!r}, {Path(path).name!r})"

    def code(self, rest: str) -> list[tuple[str, str]]:
        """Each file's module name and copy, in an order in which they run.

        It adds the side effects that they and the `rest` of the script rely on.
        """
        while self._add_side_effects(rest):
            pass
        ordered: dict[_Section, None] = {}

        def visit(section: _Section, path: tuple[_Section, ...]) -> None:
            for needed in (each for each in section.needs if each not in (*path, *ordered)):
                visit(needed, (*path, section))
            ordered.setdefault(section)

        for section in [*self._sections.values()]:
            visit(section, ())
        return [(each.source.name, self._text(each)) for each in ordered if each.kept]

    def _section(self, namespace: Mapping[str, Any]) -> _Section:
        if id(namespace) not in self._sections:
            self._sections[id(namespace)] = _Section(SourceFile(namespace))
        return self._sections[id(namespace)]

    def _use(self, section: _Section, name: ast.Name) -> tuple[ast.expr, str]:
        """Follows `helpers.f` into a copied module. Returns the part to replace, and its text."""
        source, node = section.source, name
        value, whole = source.namespace.get(name.id), name
        is_import = all(isinstance(s, IMPORTS) for s in source.binders.get(name.id, ()))
        while is_import and isinstance(value, ModuleType) and self._is_absent(value):
            whole = source.parents[whole]  # type: ignore[assignment]
            if not isinstance(whole, ast.Attribute):
                raise CannotStandAlone(f"{source.where(node)} uses {name.id} as a whole module")
            holder, value = value, getattr(value, whole.attr, None)
            if not (isinstance(value, ModuleType) and self._is_absent(value)):
                return whole, self._member(section, holder, whole.attr, node)
        return name, self._need(section, name.id)

    def _is_absent(self, module: ModuleType) -> bool:
        """Whether the script cannot import the module."""
        return module.__name__.partition(".")[0] == "fuzzkern" or self.is_copied(vars(module))

    def _member(self, section: _Section, module: ModuleType, name: str, node: ast.AST) -> str:
        if getattr(module, name, None) is masked:
            module = parts
        if not self.is_copied(vars(module)):
            where = section.source.where(node)
            raise CannotStandAlone(f"{where} needs {module.__name__}.{name} while it runs")
        section.needs[self._section(vars(module))] = None
        return self.name(vars(module), name)

    def _need(self, section: _Section, name: str) -> str:
        if name in section.names:
            return section.names[name]
        source, binders = section.source, section.source.binders.get(name, [])
        if not binders:  # A builtin, or one of `import *`.
            stars = source.binders.get("*", []) if name in source.namespace else []
            stars = [each for each in stars if isinstance(each, ast.ImportFrom)]
            binders = [s for s in stars if hasattr(_imported_from(source, s), name)][-1:]
        if binders and all(isinstance(statement, IMPORTS) for statement in binders):
            for statement in binders:
                section.names[name] = self._import(section, statement, name)
        elif binders:
            section.names[name] = self.claim(name, (source.name, name))
            for statement in binders:
                self._keep(section, statement)
        return section.names.get(name, name)

    def _import(self, section: _Section, statement: Any, name: str) -> str:
        source, names = section.source, statement.names
        aliases = [a for a in names if name in bound_by(a)] or [ast.alias(name)]
        member, value = aliases[0].name, source.namespace.get(name)
        if isinstance(statement, ast.ImportFrom):
            module = _imported_from(source, statement)
            if self._is_absent(module):
                return self._member(section, module, member, statement)
            library, lines = module.__name__, [f"from {module.__name__} import {member}"]
        else:
            library, lines = member, [f"import {alias.name}" for alias in aliases]
        is_module = isinstance(value, ModuleType)
        new = self.claim(name, value.__name__ if is_module else f"{library}.{member}")  # type: ignore[union-attr]
        if isinstance(statement, ast.Import) and not aliases[0].asname:
            lines += [f"import {name} as {new}"] * (new != name)
        elif new != member:
            lines = [f"{lines[0]} as {new}"]
        self._add_imports(section, statement, library, lines)
        return new

    def _add_imports(self, section: _Section, at: ast.stmt, library: str, lines: list[str]) -> None:
        self.libraries.add(top := library.partition(".")[0])
        if top in _HOISTED:
            self.imports.update(lines)
        else:
            lines = [*section.kept.get(at, "").splitlines(), *lines]
            section.kept[at] = "\n".join(dict.fromkeys(lines))

    def _keep(self, section: _Section, statement: ast.stmt) -> None:
        if statement in section.kept:
            return
        section.kept[statement] = ""
        source = section.source
        is_helper = source.name.removeprefix("fuzzkern.") in _HELPERS
        edits = source.without_annotations(statement) if is_helper else {}
        if isinstance(statement, DEFINITIONS):
            new = self.claim(statement.name, (source.name, statement.name))
            edits[source.name_span(statement)] = section.names.setdefault(statement.name, new)
            if isinstance(source.namespace.get(statement.name), Target):
                texts = [ast.unparse(each) for each in statement.decorator_list]
                last = max((at for at, text in enumerate(texts) if "target" in text), default=0)
                edits |= {source.line_span(d): "" for d in statement.decorator_list[: last + 1]}
        section.kept[statement] = self.copy(source, statement, edits, {})

    def _add_side_effects(self, rest: str) -> bool:
        """Returns whether it added anything."""
        before = [len(section.kept) for section in self._sections.values()]
        code = "\n".join([rest, *(t for s in self._sections.values() for t in s.kept.values())])
        for section in [*self._sections.values()]:
            source = section.source
            for statement in () if source.name.startswith("fuzzkern.") else source.tree.body:
                if isinstance(statement, IMPORTS):
                    self._import_for_effect(section, statement, code)
                elif statement not in section.kept:
                    if side_effects.is_needed(source, statement, section.names, code):
                        self._keep(section, statement)
        return before != [len(section.kept) for section in self._sections.values()]

    def _import_for_effect(self, section: _Section, statement: Any, code: str) -> None:
        """An import whose name is not used may be what registers an operator."""
        source = section.source
        for alias in statement.names:
            module: Any = sys.modules.get(alias.name)
            if isinstance(statement, ast.ImportFrom):
                module = _imported_from(source, statement)
                member = getattr(module, alias.name, None)
                module = member if isinstance(member, ModuleType) else module
            if module is None or module.__name__.partition(".")[0] in (*_HOISTED, "fuzzkern"):
                continue
            if self.is_copied(vars(module)):
                section.needs[self._section(vars(module))] = None
            elif "torch.ops." in code:
                self._add_imports(
                    section, statement, module.__name__, [f"import {module.__name__}"]
                )

    def _text(self, section: _Section) -> str:
        source, text, was_short = section.source, "", True
        for statement in sorted(section.kept, key=lambda each: each.lineno):
            is_short = not isinstance(statement, DEFINITIONS)
            text += ("\n" if is_short and was_short else "\n\n\n") + section.kept[statement]
            was_short = is_short
        text, file = text.strip("\n"), Path(source.file).name
        is_private = source.name.startswith("fuzzkern") or file.startswith("_")
        if is_private or _uses_fuzzkern(source.namespace):
            return text
        names = [(name, section.names.get(name, name)) for name in sorted(section.exported)]
        listed = ", ".join(name + f" as {new}" * (new != name) for name, new in names)
        real = f"from {source.name} import {listed}" if names else f"import {source.name}"
        copy = textwrap.indent(text, "    ")
        return f"try:\n    {real}\nexcept ImportError:  # A copy of what is needed of it.\n{copy}"


def _imported_from(source: SourceFile, statement: Any) -> ModuleType:
    name = "." * statement.level + (statement.module or "")
    name = importlib.util.resolve_name(name, source.namespace.get("__package__"))
    return sys.modules.get(name) or ModuleType(name)


def _uses_fuzzkern(namespace: Mapping[str, Any]) -> bool:
    lines = linecache.getlines(namespace["__file__"])
    return any(line.startswith(("import fuzzkern", "from fuzzkern")) for line in lines)


def is_absolute_path(text: object) -> bool:
    """Whether it names something in this machine's own folders."""
    if not isinstance(text, str) or not re.fullmatch(r"(/[^/\n\0]+){2,}/?", text):
        return False
    return not text.startswith(("/dev/", "/proc/", "/sys/")) and os.path.isdir(
        "/" + text.split("/")[1]
    )
