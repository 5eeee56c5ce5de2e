"""`fk.record`: watches a program's calls, infers and tries a declaration, and writes a harness."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fuzzkern.errors import UsageError
from fuzzkern.infer.comparison import ContractWarning
from fuzzkern.infer.forms import Form, Recorder
from fuzzkern.infer.hosts import hosting
from fuzzkern.infer.inference import infer
from fuzzkern.infer.naming import Namespace
from fuzzkern.infer.pair import Pair, Side
from fuzzkern.infer.survey import Survey
from fuzzkern.infer.targets import observed_domain, target_of
from fuzzkern.infer.watching import plain_form, watching
from fuzzkern.infer.writing import Recorded
from fuzzkern.model import symptoms
from fuzzkern.report.text import safe

_MARK = "# Written by fk.record, which will overwrite this file unless you remove this line."
_SUMMARY = '"""Each declaration is a guess from the calls that were seen. Widen it if you can."""'
_TRIAL_SECONDS = 120.0
_MOST_PROBED = 2**26
"""Elements. The reference is not asked about the ties of a larger call."""


@contextlib.contextmanager
def recording(functions: Sequence[Any], path: Path, reference: Any) -> Iterator[Path]:
    """All that can be refused is refused before the program runs."""
    path = _writable(path)
    recorders = []
    with contextlib.ExitStack() as stack:
        for given, its_reference in _with_references(functions, reference):
            function, owner = plain_form(given)
            Namespace(path.parent).expression([function, its_reference])
            recorders.append(recorder := Recorder(function, its_reference, given))
            stack.enter_context(watching(function, owner, recorder))
        yield path
    problems = [f"{r.name}: {problem}" for r in recorders for problem in r.problems]
    problems += [
        f"{recorder.name} was never called" for recorder in recorders if not recorder.count
    ]
    if not any(recorder.forms for recorder in recorders):
        raise UsageError(
            safe(f"no call was recorded, so no harness is written: {'; '.join(problems)}")
        )
    _write(path, list(_targets(recorders)))
    for problem in problems:
        warnings.warn(safe(f"fk.record left out calls: {problem}"), ContractWarning, stacklevel=3)


def _writable(path: Path) -> Path:
    path = path.expanduser().resolve()
    if path.suffix != ".py":
        raise UsageError(f"a harness is a .py file, which {path} is not")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise UsageError(f"cannot write in {path.parent}")
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_MARK.encode())):
        if not path.is_file() or path.stat().st_size:
            raise UsageError(f"{path} exists, and fk.record did not write it; name another file")
    return path


def _with_references(functions: Sequence[Any], reference: Any) -> list[tuple[Any, Any]]:
    if not functions:
        raise UsageError("fk.record needs a function to watch")
    if isinstance(reference, Mapping):
        if strangers := [function for function in reference if function not in functions]:
            raise UsageError(f"reference= names {strangers[0]!r}, which is not being recorded")
        references = [reference.get(function) for function in functions]
    else:
        references = list(reference) if isinstance(reference, list | tuple) else [reference]
        references *= len(functions) if reference is None else 1
    if len(references) != len(functions) or not all(r is None or callable(r) for r in references):
        raise UsageError("reference= takes a function, or for several a list or a dict of them")
    return list(zip(functions, references, strict=True))


def _targets(recorders: Sequence[Recorder]) -> Iterator[Recorded]:
    names: list[str] = []
    for recorder in recorders:
        for form in recorder.forms.values():
            names.append(recorder.name)
            number = names.count(recorder.name)
            yield _tried(recorder.name + f"_{number}" * (number > 1), recorder, form)


def _tried(name: str, recorder: Recorder, form: Form) -> Recorded:
    """Infers the declaration, and makes one call under it, for the terms that no summary shows."""
    sides = {"kernel": Side(recorder.function, form.args, form.kwargs)}
    if recorder.reference is not None:
        sides["reference"] = Side(recorder.reference, form.args, form.kwargs)
    pair = Pair(name, sides, form.calls[0].numbers, form.device, form.settings)
    evidence, notes = form.evidence, list[str]()
    is_small = sum(seen.elements for seen in form.calls[0].tensors.values()) <= _MOST_PROBED
    with hosting(pair, _TRIAL_SECONDS) as host:
        survey = Survey(host, evidence, {}, "reference" in sides)
        declaration = survey.inferred() if is_small else survey.with_terms(infer(evidence))
        if declaration.has_reference:
            try:
                survey.meet_reference(
                    replace(declaration, sizes=(host.declare(declaration).domain.nominal,))
                )
                if survey.has_peer:
                    raise UsageError("it launches a kernel, so it has no float64 form")
            except UsageError as error:
                notes.append(f"The reference is left out: {error}")
                survey = Survey(host, evidence, {}, has_reference=False)
        _, verdict = survey.settle(declaration)
    declaration = survey.with_terms(declaration)
    if not verdict.is_conclusive:
        notes.append(f"Its nominal case is {verdict.outcome}: {verdict.note}")
    notes += (f"Its nominal case breaks {v.gate}: {v.message}" for v in symptoms.leading(verdict))
    for note in (*notes, *pair.notes):
        warnings.warn(safe(f"{name}: {note}"), ContractWarning, stacklevel=6)
    notes += dict.fromkeys(f"{term.name}: {term.violation.message}" for term in survey.taken)
    domain = observed_domain(target_of(pair, declaration), declaration)
    return Recorded(name, recorder, form, declaration, domain, [safe(n[:300]) for n in notes])


def _write(path: Path, targets: Sequence[Recorded]) -> None:
    namespace = Namespace(path.parent, {name for t in targets for name in t.declaration.inputs})
    sources = [target.source(namespace) for target in targets]
    head = "\n".join([_MARK, _SUMMARY, "", *namespace.lines()])
    seeds = {target.name: target.seeds() for target in targets}
    path.write_text("\n\n\n".join([head, *sources]) + "\n", encoding="utf-8")
    path.with_suffix(".seeds.json").write_text(json.dumps(seeds, indent=1) + "\n")
    print(
        safe("\n\n".join([*sources, f"fk.record wrote this; next: fuzzkern run --target {path}"]))
    )
