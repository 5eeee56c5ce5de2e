"""Sorts a function's recorded calls into forms, of which each becomes one target."""

from __future__ import annotations

import enum
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fuzzkern.errors import UsageError
from fuzzkern.infer.arguments import Arguments, positional_names
from fuzzkern.infer.inference import NOT_A_SIZE, Evidence
from fuzzkern.infer.naming import Instance, Namespace
from fuzzkern.infer.observed import Observation, observe
from fuzzkern.infer.pair import Settings, device_of, name_of

MOST_FORMS = 8
MOST_CALLS = 64
"""For each form. Summarising a call waits for the device, so later ones pass unseen."""
_MOST_OF_ONE_SHAPE = 16
_DEPTH = 4
_OF_EVERY_MODULE = vars(torch.nn.Module()).keys() - {"training"}


@dataclass
class Form:
    """Calls that differ only in their tensors' sizes and values, and in their numbers."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    device: str
    settings: Settings
    parameters: list[str]
    fixed: set[int] = field(default_factory=set)
    calls: list[Observation] = field(default_factory=list)
    shapes: list[object] = field(default_factory=list)

    @property
    def evidence(self) -> Evidence:
        return Evidence(self.calls, self.fixed, self.parameters)


class _WithObjects(Arguments):
    """Also takes objects apart, since a harness has to build them again."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: list[str] = []
        self.fixed: set[int] = set()
        self._depth = 0

    def other(self, label: str, value: Any) -> Any:
        is_code = callable(value) and not isinstance(value, torch.nn.Module)
        if is_code or isinstance(value, enum.Enum | ModuleType) or not hasattr(value, "__dict__"):
            return value
        if self._depth == _DEPTH:
            raise UsageError(f"{label} holds objects too deeply")
        attributes = dict(vars(value))
        if isinstance(value, torch.nn.Module):
            attributes = {k: v for k, v in attributes.items() if k not in _OF_EVERY_MODULE}
            attributes |= {**value._parameters, **value._buffers, **value._modules}
        prefix, self._depth = "" if label == "self" else f"{label}.", self._depth + 1
        attributes = {name: self.take(prefix + name, part) for name, part in attributes.items()}
        self._depth -= 1
        return Instance(label, type(value), attributes)

    def slot(self, label: str, value: Any) -> Any:
        if self._depth and not isinstance(value, torch.Tensor):
            self.fixed.update(
                [value] if type(value) is int and not NOT_A_SIZE.search(label) else []
            )
            return value
        slot = super().slot(label, value)
        self.parameters += [slot.name] * (self._depth > 0 and isinstance(value, torch.nn.Parameter))
        self.fixed.update(value.shape if self._depth else ())
        return slot


class Recorder:
    """Keeps summaries of one function's calls. What it cannot record never stops the program."""

    def __init__(self, function: Any, reference: Any, given: Any) -> None:
        """`function` is the plain form of what the user has `given`."""
        self.function, self.reference, self.name = function, reference, name_of(given)
        self.forms: dict[str, Form] = {}
        self.count = 0
        self.problems: dict[str, None] = {}
        self._names, self._lock = positional_names(function), threading.Lock()
        self._thread = threading.local()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if getattr(self._thread, "is_busy", False):  # The summary itself calls the function.
            return
        self._thread.is_busy = True
        try:
            with self._lock, torch._C.DisableTorchFunction():
                self.count += 1
                self._add(args, kwargs)
        except UsageError as error:
            self.problems[str(error)] = None
        finally:
            self._thread.is_busy = False

    def _add(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        arguments = _WithObjects()
        template = arguments.template(self._names, args, kwargs)
        values, device = arguments.values, device_of(arguments.values)
        if device != "cpu" and torch.cuda.is_current_stream_capturing():
            raise UsageError("it was called while a CUDA graph was captured")
        settings = Settings.current(device.partition(":")[0])
        kinds = [(x.dtype, x.dim()) if torch.is_tensor(x) else type(x) for x in values.values()]
        key = repr((Namespace(Path()).arguments(*template, {}), kinds, settings.autocast))
        if key not in self.forms and len(self.forms) == MOST_FORMS:
            raise UsageError(f"its calls have more than {MOST_FORMS} forms")
        form = self.forms.get(key) or Form(*template, device, settings, arguments.parameters)
        shape = [tuple(x.shape) for x in values.values() if torch.is_tensor(x)]
        if len(form.calls) < MOST_CALLS and form.shapes.count(shape) < _MOST_OF_ONE_SHAPE:
            form.calls.append(observe(values, torch.is_grad_enabled()))
            form.shapes.append(shape)
            form.fixed |= arguments.fixed | arguments.tied_to_lists()
            self.forms[key] = form
