"""Takes a call's arguments apart into named tensors and numbers, and puts others in their place."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

_RESERVED = ("upstream", "out", "dtype", "device", "fk", "torch", "values", "kernel", "reference")
"""Names that a declaration or a written harness gives another meaning."""


@dataclass(frozen=True)
class Slot:
    """Stands where a call had the tensor or the number of this name."""

    name: str

    def value(self, values: Mapping[str, Any]) -> Any:
        return values[self.name]


class Arguments:
    """Names the tensors and numbers of one call. A tensor that is passed twice has one name."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.listed: list[list[int]] = []
        """Each list of several integers, which may be a shape or hold lengths."""

    def template(
        self, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments with a `Slot` for each tensor and number. `names` are the positions'."""
        labels = [*names, *(f"arg{at}" for at in range(len(names), len(args)))]
        positional = [self.take(label, value) for label, value in zip(labels, args, strict=False)]
        return positional, {label: self.take(label, value) for label, value in kwargs.items()}

    def take(self, label: str, value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) > 1:
            if all(type(item) is int for item in value):
                self.listed.append(list(value))

        def leaf(path: Any, item: Any) -> Any:
            name = label + pytree.keystr(path)
            if isinstance(item, torch.Size):
                return self.take(name, tuple(item))
            if isinstance(item, torch.Tensor) or type(item) in (int, float):
                return self.slot(name, item)
            return self.other(name, item)

        return pytree.tree_map_with_path(leaf, value, is_leaf=lambda x: isinstance(x, torch.Size))

    def other(self, label: str, value: Any) -> Any:
        """What stands for anything but a tensor, a number or a container."""
        return value

    def slot(self, label: str, value: Any) -> Slot:
        if isinstance(value, torch.Tensor):
            if known := next((name for name, old in self.values.items() if old is value), None):
                return Slot(known)
        name = re.sub(r"^(?=\d|$)", "x", re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_"))
        while name in self.values or name in _RESERVED or keyword.iskeyword(name):
            name += "_"
        self.values[name] = value
        return Slot(name)

    def tied_to_lists(self) -> set[int]:
        """The sizes that a list of lengths or boundaries may depend on, which must not vary."""
        tensors = [value for value in self.values.values() if isinstance(value, torch.Tensor)]
        sizes = {size for tensor in tensors for size in tensor.shape} | {1, -1}
        others = [numbers for numbers in self.listed if not sizes.issuperset(numbers)]
        return {n for each in others for n in (*each, sum(each), len(each), len(each) - 1)}


def filled(template: Any, values: Mapping[str, Any]) -> Any:
    return pytree.tree_map_only(Slot, lambda slot: slot.value(values), template)


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """That of a module's or an autograd function's `forward`. None if it publishes none."""
    function = getattr(function, "_init_fn", function)  # That of a custom operator.
    owner, skipped = getattr(function, "__self__", None), 0
    if isinstance(function, torch.nn.Module):
        function = function.forward
    elif isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        function = owner.forward
        skipped = owner.setup_context is torch.autograd.Function.setup_context
    elif schema := getattr(getattr(function, "default", function), "_schema", None):
        if not isinstance(schema, str) and not any(map(keyword.iskeyword, _names(schema))):
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            return inspect.Signature([inspect.Parameter(name, kind) for name in _names(schema)])
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    return inspect.Signature(parameters[skipped:])


def _names(schema: Any) -> list[str]:
    return [argument.name for argument in schema.arguments]


def positional_names(function: Callable[..., Any]) -> list[str]:
    signature = signature_of(function)
    parameters = signature.parameters.values() if signature else ()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def accepted(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that the function's signature admits."""
    signature = signature_of(function)
    if not signature or any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        return dict(kwargs)
    return {name: value for name, value in kwargs.items() if name in signature.parameters}
