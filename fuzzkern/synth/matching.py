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
    """Notes the tensors from which a constructor computes something."""

    def __init__(self) -> None:
        super().__init__()
        self.read: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func._opname.endswith("_like") or func._opname.startswith("new_")):
            given = filter(torch.is_tensor, tree_leaves(args[func._schema.is_mutable :]))
            self.read |= {storage_id(own): own for own in given}
        return func(*args, **(kwargs or {}))


class _Side:
    def __init__(self, build: Callable[[int], nn.Module]) -> None:
        with _Reads() as reads:
            found = tensors_of(build(SEED))
        other = tensors_of(build(SEED + 1))
        found = {path: own for path, own in found.items() if own.is_floating_point()}
        self.read = {path for path, own in found.items() if storage_id(own) in reads.read}
        self.tensors = {path: own.detach().float().cpu() for path, own in found.items()}
        self.random = {
            path for path, own in found.items() if not torch.equal(own, other.get(path, own))
        }


def match(
    state: dict[str, State],
    reference: Callable[[int], nn.Module],
    candidate: Callable[[int], nn.Module],
) -> Match:
    """The two functions build their model under a seed."""
    ours, theirs = _Side(reference), _Side(candidate)
    equals = _by_values(ours, theirs)
    sure = {path: own[0] for path, own in equals.items()}
    theirs.read |= {path for own in equals.values() if len(own) > 1 for path, _ in own}
    left = [path for path in ours.tensors if path not in sure]
    free = [path for path in theirs.tensors if path not in {own for own, _ in sure.values()}]
    options, doubts = [], []
    for size in dict.fromkeys(ours.tensors[path].numel() for path in left):
        alike = [p for p in left if ours.tensors[p].numel() == size]
        others = [p for p in free if theirs.tensors[p].numel() == size]
        options.append(_pairings(alike, others, ours, theirs))
        if len(options[-1]) > 1:
            doubts += alike
    guesses = []
    for chosen in itertools.islice(itertools.product(*options), _MOST_GUESSES):
        pairs = sure | {path: own for pairing in chosen for path, own in pairing.items()}
        spare = theirs.tensors.keys() - {own for own, _ in pairs.values()}
        guesses.append(
            {
                name: Link(
                    *pairs[own.path], _may_vary(own, pairs[own.path][0], ours, theirs, spare)
                )
                for name, own in state.items()
                if own.path in pairs
            }
        )
    links = guesses[0]
    for name, own in state.items():
        # What a constructor computes from its own values is not computed from the copied ones.
        outdated = name in links and links[name].path in theirs.read and own.path not in sure
        if own.path in ours.random and (name not in links or outdated):
            doubts.append(own.path)
    doubts += sorted(theirs.random - {link.path for link in links.values()}) * bool(
        ours.random - sure.keys()
    )
    return Match(guesses, ", ".join(dict.fromkeys(doubts)))


def _may_vary(state: State, path: str, ours: _Side, theirs: _Side, spare: set[str]) -> bool:
    """A tensor that is left over may hold this one folded into others, or packed."""
    folded = spare and state.path not in ours.random and path != state.path
    return state.variable and not (state.path in ours.read or path in theirs.read or folded)


def _by_values(ours: _Side, theirs: _Side) -> dict[str, list[tuple[str, Form]]]:
    """Random values that are equal under one seed leave no doubt, whatever their names."""
    found: dict[str, list[tuple[str, Form]]] = {}
    for path, other in itertools.product(ours.tensors, theirs.tensors):
        if path in ours.random and other in theirs.random:
            a, b = ours.tensors[path], theirs.tensors[other]
            for form in _forms(a, b):
                if torch.equal(in_form(a, form, b.shape), b):
                    found.setdefault(path, []).append((other, form))
    return found


def _forms(ours: torch.Tensor, theirs: torch.Tensor) -> list[Form]:
    if ours.numel() != theirs.numel():
        return []
    found: list[Form] = ["same"] if ours.shape == theirs.shape else []
    if ours.dim() > 1 and min(ours.shape[:2]) > 1:
        if ours.transpose(0, 1).squeeze().shape == theirs.squeeze().shape:
            return [*found, "transposed"]
    return found or ["reshaped"]


def _pairings(
    alike: list[str], others: list[str], ours: _Side, theirs: _Side
) -> list[dict[str, tuple[str, Form]]]:
    """Ways to pair tensors of one size, the likeliest first. There is one if it is certain."""

    def forms(path: str, other: str) -> list[Form]:
        return _forms(ours.tensors[path], theirs.tensors[other])

    def likeness(path: str, other: str) -> float:
        a, b = ours.tensors[path], theirs.tensors[other]
        names = difflib.SequenceMatcher(None, _words(path), _words(other)).ratio()
        equal = torch.equal(a.flatten(), b.flatten())
        both_random = path in ours.random and other in theirs.random
        return names + (path == other) + (equal or both_random) + (a.shape == b.shape) / 2

    if all(path in others and "same" in forms(path, path) for path in alike):
        return [{path: (path, "same") for path in alike}]
    if max(len(alike), len(others)) > _MOST_PERMUTED:
        return [dict(zip(alike, ((own, "reshaped") for own in others), strict=False))] * 2
    scores = {pair: likeness(*pair) for pair in itertools.product(alike, others)}
    ranked = sorted(_assignments(alike, others), key=lambda own: -sum(map(scores.__getitem__, own)))
    found = [
        {path: (other, form) for (path, other), form in zip(pairs, chosen, strict=True)}
        for pairs in ranked[:_MOST_GUESSES]
        for chosen in itertools.product(*(forms(*pair) for pair in pairs))
    ]
    reshaped = any(
        ours.tensors[path].squeeze().shape != theirs.tensors[other].squeeze().shape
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
