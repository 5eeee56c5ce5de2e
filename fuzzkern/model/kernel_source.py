"""The source of a Triton function as plain data, and one edit to it."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class KernelSource:
    """A kernel, or a `@triton.jit` function that kernels call."""

    file: str
    line: int
    """Where `text` starts: at the first decorator."""
    name: str
    text: str
    callees: Mapping[str, str] = field(default_factory=dict)
    """By the name that the text uses: the `key` of each of the user's Triton functions."""
    pointers: Mapping[str, str] = field(default_factory=dict)
    """By parameter: "float" or "int", for the pointers that compiled launches were given."""

    @property
    def key(self) -> str:
        return f"{self.file}:{self.line}"

    def parse(self) -> ast.FunctionDef:
        """The definition, at its true lines and columns."""
        indented = self.text[0].isspace()
        tree: Any = ast.parse("if True:\n" * indented + self.text).body[0]
        return ast.increment_lineno(tree.body[0] if indented else tree, self.line - 1 - indented)


@dataclass(frozen=True)
class Edit:
    """Replaces a span of a file. Columns count UTF-8 bytes from 0, as those of `ast` do."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int
    text: str
    """It has as many lines as the span, so that no other code moves."""

    def applied(self, lines: list[str], first: int = 1) -> list[str]:
        """Returns the edited lines. `first` is the number of the first one given."""
        start, end = self.line - first, self.end_line - first
        head = lines[start].encode()[: self.column].decode()
        tail = lines[end].encode()[self.end_column :].decode()
        edited = (head + self.text + tail).removesuffix("\n").split("\n")
        return [*lines[:start], *(f"{line}\n" for line in edited), *lines[end + 1 :]]
