"""Terms that no call shows, such as a precision: the kernel's own behaviour has to tell them.

A kernel is not blamed for breaking the strictest guess. The looser term is taken, and reported.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from fuzzkern.infer.declaration import Declaration
from fuzzkern.model.dtypes import FLOAT8_ACCUMULATION, dtype_name, is_narrow
from fuzzkern.model.verdict import Verdict, Violation


class Term(NamedTuple):
    """An argument of `fk.target`, and the violation that it would excuse."""

    name: str
    value: Any
    violation: Violation

    def __str__(self) -> str:
        return f"{self.name}={self.value!r}".replace("'", '"')


def conventions(
    declaration: Declaration,
    verdict: Verdict,
    dtypes: Sequence[str | None],
    stated: Collection[str],
) -> Iterator[Term]:
    """What the kernel overwrites or returns, and in which `dtypes`, unless that is `stated`."""
    inplace = declaration.terms.get("inplace", [])
    for violation in verdict.violations:
        names = [name for name in _overwritten(violation, declaration) if name not in inplace]
        if names and "inplace" not in stated:
            yield Term("inplace", [*inplace, *names], violation)
        is_dtype = (violation.gate, violation.kind) == ("PRC-01", "dtype")
        if is_dtype and "out_dtype" not in {*stated, *declaration.terms}:
            found = [name and dtype_name(name) for name in dtypes]
            found = ["dtype" if name == declaration.dtype else name for name in found]
            yield Term("out_dtype", found if len(found) > 1 else found[0], violation)


def _overwritten(violation: Violation, declaration: Declaration) -> Sequence[str]:
    if (violation.gate, violation.site) == ("ORD-02", "input"):
        return [violation.message.rpartition(" ")[2]]
    if violation.gate != "MEM-03":
        return []
    if violation.kind == "upstream":
        return ["upstream"]
    # When torch stops a write to a leaf, it does not say to which.
    return [violation.place] if violation.place else declaration.grad


def precisions(declaration: Declaration, violation: Violation, multiplies: bool) -> Iterator[Term]:
    """The precisions that are customary for the dtypes, for a wrong value.

    `multiplies` is whether the kernel may use tensor cores, which alone round float32 to tf32.
    """
    if violation.kind != "value" or "precision" in declaration.terms:
        return
    if multiplies and any("float8" in str(spec) for spec in declaration.inputs.values()):
        yield Term("precision", FLOAT8_ACCUMULATION, violation)
    if is_narrow(declaration.dtype):
        yield Term("precision", "dtype", violation)
    elif multiplies:
        yield Term("precision", "tf32", violation)
