"""Helpers to import a model's file, seed it, list its tensors, call it and move it to a device."""

from __future__ import annotations

import codecs
import contextlib
import importlib.machinery
import importlib.util
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fuzzkern.errors import HarnessError
from fuzzkern.model.dtypes import FLOATS, INTEGERS
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime.memory import bits
from fuzzkern.synth import integer_lists, module_call
from fuzzkern.synth.blame import users_code

SEED = 42
"""Both models are built under it, so equal values identify a parameter. KernelBench uses it too."""


def import_file(path: Path, name: str, known: Mapping[str, Any] | None = None) -> ModuleType:
    """Imports a file of any suffix from source: bytecode misses an edit made within a second.
    It starts with the `known` globals."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update({k: v for k, v in (known or {}).items() if not k.startswith("__")})
    source = path.read_bytes()
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise HarnessError(f"{path} is in UTF-16, which Python cannot read; save it as UTF-8")
    if source.lstrip().startswith(b"```"):
        raise HarnessError(f"{path} is Markdown; keep only the code between the ``` lines")
    with users_code():
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return module


def required(module: ModuleType, name: str) -> Any:
    if not callable(found := getattr(module, name, None)):
        raise HarnessError(f"{module.__file__} does not define {name}")
    return found


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds Python's, numpy's and torch's host generators, and restores them afterwards."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@users_code()
def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain attributes by path, in the order of their creation."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for prefix, module in model.named_modules():
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(value, torch.Tensor):
                found.setdefault(id(value), (f"{prefix}.{name}".lstrip("."), value))
    return dict(found.values())


def is_state(path: str, tensor: torch.Tensor) -> bool:
    """Whether two models share this tensor. BatchNorm's count of batches affects no result."""
    is_known = str(tensor.dtype).removeprefix("torch.") in FLOATS.keys() | INTEGERS.keys()
    return is_known and not path.endswith("num_batches_tracked")


slots = users_code()(module_call.slots)


@contextlib.contextmanager
def holding(model: nn.Module, values: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Puts other tensors at these paths, so that autograd reaches them. Tied ones stay tied."""
    places = slots(model)
    before = {path: holder[key] for path, (holder, key) in places.items()}
    others = {id(before[path]): value for path, value in values.items()}
    changed = [path for path in places if id(before[path]) in others]
    for path in changed:
        places[path][0][places[path][1]] = others[id(before[path])]
    try:
        yield
    finally:
        for path in changed:
            places[path][0][places[path][1]] = before[path]


@contextlib.contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Undoes the block's assignments to the model's attributes, such as a table that it caches."""
    holders = [each for part in model.modules() for each in (vars(part), part._buffers)]
    before = [*map(dict, holders)]
    try:
        yield
    finally:
        for holder, items in zip(holders, before, strict=True):
            holder.clear()
            holder.update(items)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hides the block from every dispatch mode and function mode that is active."""
    with _disable_current_modes(), contextlib.ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(_pop_mode_temporarily())
        yield


@users_code()
def set_mode(model: nn.Module, training: bool) -> None:
    """Sets training or eval mode. Dropout stays off: no two implementations draw the same mask."""
    model.train(training)
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.eval()


def outputs_of(model: nn.Module, arguments: Sequence[Any], device: str | torch.device) -> list[Any]:
    """Calls the model, and returns its outputs as one flat list."""
    arguments = integer_lists.released(arguments)
    with users_code():
        return flattened(model(*arguments), device)


def as_floats(arguments: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """The arguments with integer and bool tensors cast, as KernelBench passes them."""
    given = integer_lists.released(arguments)
    return tree_map_only(torch.Tensor, lambda x: x if x.is_floating_point() else x.to(dtype), given)


def flattened(returned: Any, device: str | torch.device) -> list[Any]:
    """Nested tuples, lists and dicts as one list, with numbers as tensors."""
    found = []
    for leaf in tree_leaves(returned, is_leaf=lambda node: isinstance(node, dict)):
        if isinstance(leaf, dict):  # Equal dicts may differ in their order.
            found += flattened([leaf[key] for key in sorted(leaf, key=str)], device)
        else:
            is_number = isinstance(leaf, bool | int | float)
            found.append(torch.tensor(leaf, device=device) if is_number else leaf)
    return found


def storage_id(tensor: torch.Tensor) -> int:
    """Identifies a tensor's storage. Unlike an address, it also tells meta tensors apart."""
    return tensor.untyped_storage()._cdata


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return bits(tensor).contiguous().view(-1).view(torch.uint8)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    def parts(tensor: torch.Tensor) -> torch.Tensor:
        return as_bytes(torch.view_as_real(tensor) if tensor.is_complex() else tensor)

    return torch.equal(parts(first), parts(second))


class Relocated(TorchFunctionMode):
    """Sends to one device whatever the reference hard-codes for another."""

    def __init__(self, device: str | torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.cuda, torch.Tensor.cpu):
            return args[0].to(self._device)
        if func is torch.Tensor.data_ptr and args[0].is_meta:  # A launch would fault the device.
            raise Unrunnable("the reference is a kernel itself, and so has no float64 form")
        if func is torch.Tensor.to:
            args = [self._moved(value) for value in args]
        kwargs = {
            key: self._moved(value) if key == "device" else value
            for key, value in (kwargs or {}).items()
        }
        return func(*args, **kwargs)

    def _moved(self, value: Any) -> Any:
        return self._device if isinstance(value, str | torch.device) else value
