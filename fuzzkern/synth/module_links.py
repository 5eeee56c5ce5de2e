"""Decides which of the reference's tensors each tensor of another module gets."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from fuzzkern.errors import HarnessError
from fuzzkern.model.names import unknown
from fuzzkern.synth import modules
from fuzzkern.synth.matching import in_form, match
from fuzzkern.synth.module_call import transposed
from fuzzkern.synth.module_state import Builder, Sample, input_name
from fuzzkern.synth.plan import Link, State

Links = dict[str, Any]
"""By the other module's path: an input's name, or a function followed by its inputs' names."""


def link(
    other: Builder,
    reference: Builder,
    samples: list[Sample],
    paths: Collection[str],
    stated: Mapping[str, Any],
) -> Links:
    """Links the reference's `paths` as `stated`, then by name, then by values, sizes and likeness.

    Raises HarnessError if a random tensor of `other` gets none, as its results could not agree.
    """
    links = {path: _stated(path, source, paths) for path, source in stated.items()}
    seen: set[str] = set()
    for at in one_of_each_structure(samples, other):
        theirs, again = (modules.tensors_of(other(at.values, seed)) for seed in (0, 1))
        seen |= theirs.keys()
        used = names_in(links)
        left = [path for path in paths if path in at.tensors and input_name(path) not in used]
        for path in (path for path in left if path in theirs and path not in links):
            ours = at.tensors[path]
            if ours.squeeze().shape == theirs[path].squeeze().shape:
                links[path] = input_name(path)
        for is_parameter in (True, False):
            used = names_in(links)
            ours_left = _of_kind(
                at.tensors, is_parameter, [p for p in left if input_name(p) not in used]
            )
            theirs_left = _of_kind(theirs, is_parameter, [p for p in theirs if p not in links])
            if ours_left and theirs_left:
                links |= _matched(reference, other, at, ours_left, theirs_left)
        for path, tensor in theirs.items():
            if path not in links and not modules.same_bits(tensor, again[path]):
                raise HarnessError(
                    f"{path} of {other.role} is random, and matches no tensor of the reference;"
                    f' say what it holds with parameters={{"{path}": ...}}'
                )
    for path in stated.keys() - seen:
        raise HarnessError(f"parameters names an {unknown(f'tensor of {other.role}', path, seen)}")
    return links


def names_in(links: Links) -> set[str]:
    """The inputs that the links use."""
    sources = ([source] if isinstance(source, str) else source[1:] for source in links.values())
    return {name for names in sources for name in names}


def _stated(path: str, source: Any, paths: Collection[str]) -> Any:
    known = [*map(input_name, paths)]
    if not (callable(source) or isinstance(source, str)):
        raise HarnessError(f"parameters must map {path!r} to a path or a function, not {source!r}")
    names = [*inspect.signature(source).parameters] if callable(source) else [input_name(source)]
    for name in names:
        if name not in known:
            problem = unknown("tensor of the reference", name, known)
            raise HarnessError(f"parameters[{path!r}] names an {problem}")
    return (source, *names) if callable(source) else names[0]


def one_of_each_structure(samples: list[Sample], other: Builder) -> list[Sample]:
    """For each set of tensors that options can give, the sample whose sizes differ most."""

    def variety(at: Sample) -> int:
        return len({size for tensor in at.tensors.values() for size in tensor.shape if size > 1})

    chosen: dict[tuple[str, ...], Sample] = {}
    errors: dict[tuple[str, ...], Exception] = {}
    for at in sorted(samples, key=variety, reverse=True):
        if (key := tuple(at.tensors)) not in chosen:
            try:
                other(at.values)
                chosen[key] = at
            except Exception as error:  # The search will report these sizes.
                errors.setdefault(key, error)
    for key in errors.keys() - chosen.keys():
        raise errors[key]
    return [*chosen.values()]


def _of_kind(
    tensors: Mapping[str, torch.Tensor], is_parameter: bool, paths: list[str]
) -> list[str]:
    floats = (path for path in paths if tensors[path].is_floating_point())
    return [path for path in floats if isinstance(tensors[path], nn.Parameter) == is_parameter]


def _matched(
    reference: Builder, other: Builder, at: Sample, ours: list[str], theirs: list[str]
) -> Links:
    """The links that `match` is sure of, or that alone join tensors with equal initial values."""
    found = match(
        {path: State(path, [], True) for path in ours},
        lambda seed: _holding(reference(at.values, seed), ours),
        lambda seed: _holding(other(at.values, seed), theirs),
    )
    initial = modules.tensors_of(other(at.values))

    def is_equal(path: str, to: Link) -> bool:
        wanted = initial[to.path]
        return torch.equal(in_form(at.tensors[path], to.form, wanted.shape).to(wanted), wanted)

    links: Links = {}
    for path, to in found.guesses[0].items():
        options = {(g[path].path, g[path].form): g[path] for g in found.guesses if path in g}
        equal = [option for option in options.values() if is_equal(path, option)]
        is_sure = len(options) == 1 and path not in found.doubt.split(", ")
        if not isinstance(at.tensors[path], nn.Parameter) or not is_sure:
            if len(equal) != 1 or equal[0].path in links:
                continue
            to = equal[0]
        name = input_name(path)
        links[to.path] = (transposed, name) if to.form == "transposed" else name
    return links


def _holding(module: nn.Module, paths: list[str]) -> nn.Module:
    """A module with only these tensors, under the same paths."""
    holder, tensors = nn.Module(), modules.tensors_of(module)
    vars(holder).update({path: tensors[path] for path in paths})
    return holder
