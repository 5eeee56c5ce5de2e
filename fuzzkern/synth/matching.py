"""Finds the candidate's tensor for each of the reference's parameters and buffers."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fuzzkern.runtime.modes import Mode
from fuzzkern.synth.modules import SEED, storage_id, tensors_of
from fuzzkern.synth.plan import Link, State

Form = Literal["same", "reshaped", "transposed"]
_MOST_GUESSES = 12
_MOST_PERMUTED = 6
_SYNONYMS = {"gamma": "weight", "w": "weight", "beta": "bias", "b": "bias"}


def in_form(values: torch.Tensor, form: Form, shape: torch.Size) -> torch.Tensor:
    """The reference's values as the candidate holds them."""
    return (values.transpose(0, 1) if form == "transposed" else values).reshape(shape)


@dataclass(frozen=True)
class Match:
    guesses: list[dict[str, Link]]
    """The likeliest first."""
    doubt: str
    """Why a disagreement under these links would prove nothing; empty if it would."""


class _Reads(Mode):
    """Records the tensors from which a constructor computes something."""

    def __init__(self) -> None:
        super().__init__()
        self.read: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func._opname.endswith("_like") or func._opname.startswith("new_")):
            given = filter(torch.is_tensor, tree_leaves(args[func._schema.is_mutable :]))
            self.read |= {storage_id(tensor): tensor for tensor in given}
        return func(*args, **(kwargs or {}))


class _ModelTensors:
    def __init__(self, build: Callable[[int], nn.Module]) -> None:
        with _Reads() as reads:
            found = tensors_of(build(SEED))
        other = tensors_of(build(SEED + 1))
        found = {path: tensor for path, tensor in found.items() if tensor.is_floating_point()}
        self.read = {path for path, tensor in found.items() if storage_id(tensor) in reads.read}
        self.tensors = {path: tensor.detach().float().cpu() for path, tensor in found.items()}
        self.random = {
            path
            for path, tensor in found.items()
            if not torch.equal(tensor, other.get(path, tensor))
        }


def match(
    state: dict[str, State],
    build_reference: Callable[[int], nn.Module],
    build_candidate: Callable[[int], nn.Module],
) -> Match:
    """Links each entry of `state` to a tensor of the candidate. The builders take a seed."""
    reference, candidate = _ModelTensors(build_reference), _ModelTensors(build_candidate)
    equals = _by_values(reference, candidate)
    sure = {path: equal[0] for path, equal in equals.items()}
    candidate.read |= {path for equal in equals.values() if len(equal) > 1 for path, _ in equal}
    left = [path for path in reference.tensors if path not in sure]
    free = [path for path in candidate.tensors if path not in {taken for taken, _ in sure.values()}]
    options, doubts = [], []
    for size in dict.fromkeys(reference.tensors[path].numel() for path in left):
        alike = [p for p in left if reference.tensors[p].numel() == size]
        others = [p for p in free if candidate.tensors[p].numel() == size]
        options.append(_pairings(alike, others, reference, candidate))
        if len(options[-1]) > 1:
            doubts += alike
    guesses = []
    for chosen in itertools.islice(itertools.product(*options), _MOST_GUESSES):
        pairs = sure | {path: paired for pairing in chosen for path, paired in pairing.items()}
        spare = candidate.tensors.keys() - {taken for taken, _ in pairs.values()}
        links = {}
        for name, entry in state.items():
            if entry.path in pairs:
                path, form = pairs[entry.path]
                links[name] = Link(path, form, _may_vary(entry, path, reference, candidate, spare))
        guesses.append(links)
    links = guesses[0]
    for name, entry in state.items():
        # What a constructor computes from its own values is not computed from the copied ones.
        outdated = name in links and links[name].path in candidate.read and entry.path not in sure
        if entry.path in reference.random and (name not in links or outdated):
            doubts.append(entry.path)
    if reference.random - sure.keys():
        doubts += sorted(candidate.random - {link.path for link in links.values()})
    return Match(guesses, ", ".join(dict.fromkeys(doubts)))


def _may_vary(
    state: State, path: str, reference: _ModelTensors, candidate: _ModelTensors, spare: set[str]
) -> bool:
    """Whether a parameter may be fuzzed: not if a `spare` tensor may hold it folded or packed."""
    folded = spare and state.path not in reference.random and path != state.path
    return state.variable and not (state.path in reference.read or path in candidate.read or folded)


def _by_values(
    reference: _ModelTensors, candidate: _ModelTensors
) -> dict[str, list[tuple[str, Form]]]:
    """Pairs the random tensors that are equal under one seed, whatever their names."""
    found: dict[str, list[tuple[str, Form]]] = {}
    for path, other in itertools.product(reference.tensors, candidate.tensors):
        if path in reference.random and other in candidate.random:
            a, b = reference.tensors[path], candidate.tensors[other]
            for form in _forms(a, b):
                if torch.equal(in_form(a, form, b.shape), b):
                    found.setdefault(path, []).append((other, form))
    return found


def _forms(reference: torch.Tensor, candidate: torch.Tensor) -> list[Form]:
    if reference.numel() != candidate.numel():
        return []
    found: list[Form] = ["same"] if reference.shape == candidate.shape else []
    if reference.dim() > 1 and min(reference.shape[:2]) > 1:
        if reference.transpose(0, 1).squeeze().shape == candidate.squeeze().shape:
            return [*found, "transposed"]
    return found or ["reshaped"]


def _pairings(
    alike: list[str], others: list[str], reference: _ModelTensors, candidate: _ModelTensors
) -> list[dict[str, tuple[str, Form]]]:
    """Ways to pair tensors of one size, the likeliest first. Only a certain one comes alone."""

    def forms(path: str, other: str) -> list[Form]:
        return _forms(reference.tensors[path], candidate.tensors[other])

    def likeness(path: str, other: str) -> float:
        a, b = reference.tensors[path], candidate.tensors[other]
        names = difflib.SequenceMatcher(None, _words(path), _words(other)).ratio()
        equal = torch.equal(a.flatten(), b.flatten())
        both_random = path in reference.random and other in candidate.random
        return names + (path == other) + (equal or both_random) + (a.shape == b.shape) / 2

    if all(path in others and "same" in forms(path, path) for path in alike):
        return [{path: (path, "same") for path in alike}]
    if max(len(alike), len(others)) > _MOST_PERMUTED:
        return [dict(zip(alike, ((other, "reshaped") for other in others), strict=False))] * 2
    scores = {pair: likeness(*pair) for pair in itertools.product(alike, others)}
    ranked = sorted(
        _assignments(alike, others), key=lambda pairs: -sum(map(scores.__getitem__, pairs))
    )
    found = [
        {path: (other, form) for (path, other), form in zip(pairs, chosen, strict=True)}
        for pairs in ranked[:_MOST_GUESSES]
        for chosen in itertools.product(*(forms(*pair) for pair in pairs))
    ]
    reshaped = any(
        reference.tensors[path].squeeze().shape != candidate.tensors[other].squeeze().shape
        for path, (other, form) in found[0].items()
        if form == "reshaped"
    )
    return found * 2 if reshaped and len(found) == 1 else found


def _assignments(alike: list[str], others: list[str]) -> Iterator[list[tuple[str, str]]]:
    count = min(len(alike), len(others))
    for paths in itertools.combinations(alike, count):
        for chosen in itertools.permutations(others, count):
            yield list(zip(paths, chosen, strict=True))


def _words(path: str) -> str:
    return " ".join(_SYNONYMS.get(word, word) for word in re.split(r"[._]", path.lower()))
