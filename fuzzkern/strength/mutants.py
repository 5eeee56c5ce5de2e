"""Lists the mutants of a target's Triton functions, and picks a sample of them."""

from __future__ import annotations

import ast
import itertools
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from fuzzkern.model.kernel_source import Edit, KernelSource
from fuzzkern.strength.coverage import UNPROBED, evidence
from fuzzkern.strength.faults import FAULTS, Code
from fuzzkern.strength.hazards import Hazards
from fuzzkern.strength.program import called

_ATOMS = (ast.Name, ast.Constant, ast.Call, ast.Attribute, ast.Subscript, ast.Tuple)
_DELIMITED = (ast.Call, ast.keyword, ast.stmt)


@dataclass(frozen=True)
class Mutant:
    """A Triton function with one planted fault."""

    function: KernelSource
    fault: str
    """A key of `FAULTS`."""
    edit: Edit
    before: str
    after: str
    """The code that is replaced, and what replaces it."""
    evidence: frozenset[str]
    """A case ran the changed line if it has any of these features."""
    is_hazardous: bool = False
    """On a GPU it might never end, or stray where no probe can stop it."""
    needs_probes: bool = True
    """If not, it changes only values: no address, mask, branch or loop depends on it."""

    def is_run_by(self, features: Collection[str]) -> bool:
        return UNPROBED in features or not self.evidence.isdisjoint(features)

    @property
    def name(self) -> str:
        """Tells it from the target's other mutants, wherever the files are."""
        edit = self.edit
        return f"{self.function.name}:{edit.line}:{edit.column + 1} {self.before} -> {self.after}"

    def lines(self) -> tuple[str, str]:
        """The lines that the edit touches, before and after it, each joined into one."""
        lines, first = self.function.text.split("\n"), self.function.line
        span = slice(self.edit.line - first, self.edit.end_line - first + 1)
        old, new = lines[span], self.edit.applied(lines, first)[span]
        return " ".join(" ".join(old).split()), " ".join(" ".join(new).split())


def all_mutants(sources: Iterable[KernelSource], strays_are_waived: bool = False) -> list[Mutant]:
    """Every mutant of the functions, in the order of their files and lines."""
    code = Code(sorted(sources, key=lambda source: (source.file, source.line)))
    hazards, found = Hazards(code, strays_are_waived), dict[Edit, Mutant]()
    accesses = Hazards(code, strays_are_waived=True)
    for place in code.nodes():
        for fault, changes in FAULTS.items():
            for node, text in changes(place, code):
                source, before = code.sources[code.owner[node]], ast.unparse(node)
                edit, features = _edit(source.file, node, text, code), evidence(code, node)
                unsafe = hazards.forbids(node, shortens_a_loop=fault == "loop cut short")
                if text != before and not _is_an_assertion(node, code):
                    mutant = Mutant(
                        source,
                        fault,
                        edit,
                        before,
                        text,
                        frozenset(features),
                        unsafe,
                        accesses.forbids(node),
                    )
                    found.setdefault(edit, mutant)
    return sorted(found.values(), key=lambda m: (m.edit.file, m.edit.line, m.edit.column))


def shuffled(mutants: Iterable[Mutant], seed: int) -> Iterator[Mutant]:
    """In a random order that takes each kind of fault in turn, so that a sample has them all."""
    rng, kinds = random.Random(seed), defaultdict[str, list[Mutant]](list)
    for mutant in mutants:
        kinds[mutant.fault].append(mutant)
    piles = [rng.sample(pile, len(pile)) for pile in kinds.values()]
    rng.shuffle(piles)
    return filter(None, itertools.chain(*itertools.zip_longest(*piles)))


def callers(function: KernelSource, sources: Mapping[str, KernelSource]) -> set[str]:
    """The names of the function, and of all those that lead to it."""
    keys = [function.key]
    for key in keys:
        keys += [s.key for s in sources.values() if key in s.callees.values() and s.key not in keys]
    return {sources[key].name for key in keys}


def _edit(file: str, node: ast.expr | ast.stmt, text: str, code: Code) -> Edit:
    assert node.end_lineno is not None and node.end_col_offset is not None
    padding = "\n" * (node.end_lineno - node.lineno)
    if isinstance(node, ast.stmt):
        text += padding
    else:
        parent = code.parent[node]
        stands_alone = isinstance(parent, _DELIMITED) or _is_the_same_form(node, text)
        is_atom = isinstance(ast.parse(text, mode="eval").body, _ATOMS)
        if padding or not (is_atom or stands_alone):
            text = f"({text}{padding})"
    return Edit(file, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset, text)


def _is_the_same_form(node: ast.AST, text: str) -> bool:
    """Whether both are comparisons, so that the new one needs no brackets that the old did not."""
    return isinstance(node, ast.Compare) and isinstance(
        ast.parse(text, mode="eval").body, ast.Compare
    )


def _is_an_assertion(node: ast.AST, code: Code) -> bool:
    """An assertion, a hint or a print changes no result."""
    quiet = ("assume", "static_assert", "device_assert", "static_print", "device_print")
    return any(
        isinstance(outer, ast.Assert) or called(outer) in quiet for outer in code.ancestors(node)
    )
