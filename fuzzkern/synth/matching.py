"""Finds the candidate's tensor for each of the reference's parameters and buffers."""

from __future__ import annotations

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fuzzkern.model.dtypes import is_float8
from fuzzkern.model.shapes import Dims, names_in
from fuzzkern.runtime.modes import Mode
from fuzzkern.synth.modules import SEED, is_state, same_bits, storage_id, tensors_of
from fuzzkern.synth.plan import Form, Link, Match, Plan, State

_MOST_GUESSES = 12
_MOST_PERMUTED = 6
_SYNONYMS = {"gamma": "weight", "w": "weight", "beta": "bias", "b": "bias"}
Pairing = dict[str, tuple[str, Form]]
"""For paths of the reference: the candidate's path, and the form in which that holds the values."""


def in_form(values: torch.Tensor, form: Form, shape: torch.Size) -> torch.Tensor:
    """The reference's values as the candidate holds them."""
    return (values.transpose(0, 1) if form == "transposed" else values).reshape(shape)


class _Reads(Mode):
    """Records the tensors from which a constructor computes something, and those that it draws."""

    def __init__(self) -> None:
        super().__init__()
        self.read: dict[int, torch.Tensor] = {}
        self.drawn: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func._opname.endswith("_like") or func._opname.startswith("new_")):
            given = filter(torch.is_tensor, tree_leaves(args[func._schema.is_mutable :]))
            self.read |= {storage_id(tensor): tensor for tensor in given}
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and torch.is_tensor(result):
            self.drawn[storage_id(result)] = result
        return result


class _Tensors:
    """A model's tensors by path, those that its constructor reads, and the random ones."""

    def __init__(self, build: Callable[[int], nn.Module]) -> None:
        with _Reads() as reads:
            found = tensors_of(build(SEED))
        other = tensors_of(build(SEED + 1))
        found = {path: x for path, x in found.items() if is_state(path, x)}
        self.read = {path for path, x in found.items() if storage_id(x) in reads.read}
        self.drawn = sum(
            x.untyped_storage().nbytes() // x.element_size() for x in reads.drawn.values()
        )
        self.tensors = {path: _comparable(x) for path, x in found.items()}
        self.random = {path for path, x in found.items() if not same_bits(x, other.get(path, x))}


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else torch.int64)


def _kind(tensor: torch.Tensor) -> tuple[int, bool]:
    """Only tensors of one kind can stand for each other."""
    return tensor.numel(), tensor.is_floating_point()


def match(
    state: dict[str, State],
    build_reference: Callable[[int], nn.Module],
    build_candidate: Callable[[int], nn.Module],
) -> Match:
    """Links each entry of `state` to a tensor of the candidate. The builders take a seed."""
    ref, cand = _Tensors(build_reference), _Tensors(build_candidate)
    equals = _without_clones(_by_values(ref, cand))
    sure = {path: equal[0] for path, equal in equals.items()}
    cand.read |= {path for equal in equals.values() if len(equal) > 1 for path, _ in equal}
    left = [path for path in ref.tensors if path not in sure]
    free = [path for path in cand.tensors if path not in {taken for taken, _ in sure.values()}]
    options, doubts = [], []
    for kind in dict.fromkeys(_kind(ref.tensors[path]) for path in left):
        alike = [p for p in left if _kind(ref.tensors[p]) == kind]
        others = [p for p in free if _kind(cand.tensors[p]) == kind]
        by_role = _by_role(alike, others, ref, cand, sure)
        options.append([by_role] if by_role else _pairings(alike, others, ref, cand))
        if len(options[-1]) > 1:
            doubts += alike
    combined = itertools.islice(itertools.product(*options), _MOST_GUESSES)
    ways = [{path: to for pairing in each for path, to in pairing.items()} for each in combined]
    guesses = []
    for way in _with_ordered(ways, doubts, ref, cand):
        pairs = sure | way
        spare = cand.tensors.keys() - {taken for taken, _ in pairs.values()}
        links = {}
        for name, entry in state.items():
            if entry.path in pairs:
                path, form = pairs[entry.path]
                links[name] = Link(path, form, _may_vary(entry, path, ref, cand, spare))
        guesses.append(links)
    links = guesses[0]
    linked = {link.path for link in links.values()}
    # Then what has no link is missing, and not held in another form or place.
    is_all_known = linked == cand.tensors.keys() and cand.drawn <= sum(
        cand.tensors[path].numel() for path in linked
    )
    for name, entry in state.items():
        # What a constructor computes from its own values is not computed from the copied ones.
        outdated = name in links and links[name].path in cand.read and entry.path not in sure
        if entry.path in ref.random and (outdated or not (name in links or is_all_known)):
            doubts.append(entry.path)
    if ref.random - sure.keys():
        doubts += sorted(cand.random - linked)
    unsure = {name: links.get(name) for name, entry in state.items() if entry.path in doubts}
    start_equal = len(unsure) == len({*doubts}) and all(
        link and _start_equal(state[name].path, link.path, ref, cand)
        for name, link in unsure.items()
    )
    certain = {name: link for name, link in links.items() if name not in unsure}
    return Match(guesses, ", ".join(dict.fromkeys(doubts)), certain if start_equal else None)


def unequal_sizes(plan: Plan, dims: Dims) -> dict[str, int]:
    """Other sizes for those of the parameters' dims that are equal to an earlier one."""
    axes = (axis for entry in plan.state.values() for axis in entry.shape)
    names = sorted({name for axis in axes for name in names_in(axis)})
    found: dict[str, int] = {}
    for name in names:
        size = dims[name]
        while size in found.values():
            size += plan.sizes[name].step * max(size // plan.sizes[name].step // 4, 1)
        found[name] = size
    return {name: size for name, size in found.items() if size != dims[name]}


def settled_by(state: dict[str, State], found: Match, other: Match) -> Match:
    """`found` with no doubt, if a match at `other` sizes is certain of all that it doubts."""
    unsure = set(found.doubt.split(", "))
    names = [name for name, entry in state.items() if entry.path in unsure]
    if len(names) < len(unsure) or not unsure.isdisjoint(other.doubt.split(", ")):
        return found
    for links in found.guesses:
        if all(name in links and links[name] == other.guesses[0].get(name) for name in names):
            return Match([links], "")
    return found


def _with_ordered(
    ways: list[Pairing], unsure: list[str], ref: _Tensors, cand: _Tensors
) -> list[Pairing]:
    """Adds the ways that pair the `unsure` tensors in the order of their creation, with or without
    keeping equal names together. A deep model has too many permutations to come upon these."""
    settled = {path: to for path, to in ways[0].items() if path not in unsure}
    wanted = {other for way in ways for path, (other, _) in way.items() if path in unsure}
    others = [path for path in cand.tensors if path in wanted]

    def ordered(by_name: bool, transposes: bool) -> Pairing:
        named = [p for p in unsure if by_name and p in others and _forms(*tensors(p, p))]
        found, left = {path: path for path in named}, [p for p in others if p not in named]
        for path in (path for path in unsure if path not in named):
            if other := next((p for p in left if _forms(*tensors(path, p))), None):
                found[path] = left.pop(left.index(other))
        return settled | {
            path: (other, _forms(*tensors(path, other))[-(transposes and is_matrix(path))])
            for path, other in found.items()
        }

    def tensors(path: str, other: str) -> tuple[torch.Tensor, torch.Tensor]:
        return ref.tensors[path], cand.tensors[other]

    def is_matrix(path: str) -> bool:
        return ref.tensors[path].dim() == 2

    in_order, by_name = ([ordered(named, t) for t in (False, True)] for named in (False, True))
    # Fusing layers renumbers them, so that like names mislead.
    is_parallel = _outline(ref) == _outline(cand) and ref.tensors.keys() != cand.tensors.keys()
    if is_parallel:
        ranked = [*in_order, *ways[:1], *by_name, *ways]
    elif max(Counter(_kind(ref.tensors[p]) for p in unsure).values(), default=0) > _MOST_PERMUTED:
        ranked = [*by_name, *in_order, *ways]
    elif len(unsure) > _MOST_PERMUTED:
        ranked = [*ways[:1], *by_name, *in_order, *ways]
    else:
        ranked = ways
    return [way for at, way in enumerate(ranked) if way not in ranked[:at]][:_MOST_GUESSES]


def _outline(model: _Tensors) -> list[tuple[tuple[int, bool], str]]:
    """Each tensor's kind and the last word of its name."""
    return [(_kind(x), _words(path).rpartition(" ")[2]) for path, x in model.tensors.items()]


def _start_equal(path: str, other: str, ref: _Tensors, cand: _Tensors) -> bool:
    """Whether the two have the same values under any seed."""
    return path not in ref.random and torch.equal(ref.tensors[path], cand.tensors[other])


def _by_role(
    alike: list[str],
    others: list[str],
    ref: _Tensors,
    cand: _Tensors,
    sure: dict[str, tuple[str, Form]],
) -> dict[str, tuple[str, Form]]:
    """Pairs constants, such as those of renamed norms, by the last word of their names, and if need
    be by the matched tensor that they follow. Empty unless that pairs them all."""
    anchors = {path: path for path in sure}, {other: path for path, (other, _) in sure.items()}
    for own, theirs in (({}, {}), anchors):
        roles, places = _roles(alike, ref, own), _roles(others, cand, theirs)
        if len(roles) == len(alike) == len(others) and roles.keys() == places.keys():
            pairs = {path: places[role] for role, path in roles.items()}
            is_renamed = any(path not in others for path in alike)
            if is_renamed and all(_start_equal(*pair, ref, cand) for pair in pairs.items()):
                return {path: (other, "same") for path, other in pairs.items()}
    return {}


def _roles(
    paths: list[str], model: _Tensors, anchors: dict[str, str]
) -> dict[tuple[str, str], str]:
    """The paths, by the latest anchor before each and the last word of its name."""
    found, anchor = {}, ""
    for path in model.tensors:
        anchor = anchors.get(path, anchor)
        if path in paths:
            found[anchor, _words(path).rpartition(" ")[2]] = path
    return found


def _may_vary(state: State, path: str, ref: _Tensors, cand: _Tensors, spare: set[str]) -> bool:
    """Whether a parameter may be fuzzed: not if a `spare` tensor may hold it folded or packed."""
    folded = spare and state.path not in ref.random and path != state.path
    if state.role or is_float8(state.dtype):  # A quantiser reads them, but keeps no other form.
        return state.variable and not spare
    return state.variable and not (state.path in ref.read or path in cand.read or folded)


def _by_values(ref: _Tensors, cand: _Tensors) -> dict[str, list[tuple[str, Form]]]:
    """Pairs the random tensors that are equal under one seed, whatever their names."""
    found: dict[str, list[tuple[str, Form]]] = {}
    for path, other in itertools.product(ref.tensors, cand.tensors):
        if path in ref.random and other in cand.random:
            a, b = ref.tensors[path], cand.tensors[other]
            for form in _forms(a, b):
                if torch.equal(in_form(a, form, b.shape), b):
                    found.setdefault(path, []).append((other, form))
    return found


def _without_clones(
    equals: dict[str, list[tuple[str, Form]]],
) -> dict[str, list[tuple[str, Form]]]:
    """Where both models have copies of a layer under the same names, as `nn.TransformerEncoder`
    makes them, each copy stands for its namesake."""

    def is_cloned(path: str) -> bool:
        equal = equals[path]
        are_twins = all(form == "same" and equals.get(other) == equal for other, form in equal)
        return are_twins and {p for p in equals if equals[p] == equal} == dict(equal).keys()

    return {path: [(path, "same")] if is_cloned(path) else equals[path] for path in equals}


def _forms(ref: torch.Tensor, cand: torch.Tensor) -> list[Form]:
    if _kind(ref) != _kind(cand):
        return []
    found: list[Form] = ["same"] if ref.shape == cand.shape else []
    if ref.dim() > 1 and min(ref.shape[:2]) > 1:
        if ref.transpose(0, 1).squeeze().shape == cand.squeeze().shape:
            return [*found, "transposed"]
    return found or ["reshaped"]


def _pairings(
    alike: list[str], others: list[str], ref: _Tensors, cand: _Tensors
) -> list[dict[str, tuple[str, Form]]]:
    """Ways to pair tensors of one size, the likeliest first. Only a certain one comes alone."""

    def forms(path: str, other: str) -> list[Form]:
        return _forms(ref.tensors[path], cand.tensors[other])

    def likeness(path: str, other: str) -> float:
        a, b = ref.tensors[path], cand.tensors[other]
        names = difflib.SequenceMatcher(None, _words(path), _words(other)).ratio()
        equal = torch.equal(a.flatten(), b.flatten())
        both_random = path in ref.random and other in cand.random
        return names + (path == other) + (equal or both_random) + (a.shape == b.shape) / 2

    if all(path in others and "same" in forms(path, path) for path in alike):
        return [{path: (path, "same") for path in alike}]
    if max(len(alike), len(others)) > _MOST_PERMUTED:
        return [dict(zip(alike, ((other, "reshaped") for other in others), strict=False))] * 2
    scores = {pair: likeness(*pair) for pair in itertools.product(alike, others)}
    ranked = sorted(_assignments(alike, others), key=lambda way: -sum(scores[p] for p in way))
    found = [
        {path: (other, form) for (path, other), form in zip(pairs, chosen, strict=True)}
        for pairs in ranked[:_MOST_GUESSES]
        for chosen in itertools.product(*(forms(*pair) for pair in pairs))
    ]
    reshaped = any(
        ref.tensors[path].squeeze().shape != cand.tensors[other].squeeze().shape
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
