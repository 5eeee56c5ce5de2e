"""A kernel and a reference, as functions of the named tensors and numbers of one example call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fuzzkern.errors import UsageError
from fuzzkern.infer.arguments import Arguments, Slot, accepted, filled, positional_names
from fuzzkern.infer.captured import captured, sizes_held
from fuzzkern.infer.inference import Evidence
from fuzzkern.infer.observed import observe

Function = Callable[..., Any]


class Side(nn.Module):
    """A function, which owns the modules that it uses so that their state can be replaced."""

    def __init__(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self.call = function, args, accepted(function, kwargs)
        modules = (part for _, part in captured(function) if isinstance(part, nn.Module))
        self.used = nn.ModuleList(dict.fromkeys(modules))
        self.state: dict[str, str] = {}
        """The path of a parameter or a buffer, and the input that replaces it."""

    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(self.named_parameters()) | dict(self.named_buffers())

    def forward(self, values: Mapping[str, Any]) -> Any:
        function, args, kwargs = self.call
        return function(*filled(args, values), **filled(kwargs, values))

    def run(self, values: Mapping[str, Any]) -> Any:
        if not self.state:
            return self.forward(values)
        state = {path: values[name] for path, name in self.state.items()}
        return torch.func.functional_call(self, state, (values,))


@dataclass(frozen=True)
class Settings:
    """The caller's settings of torch that change what a call computes."""

    autocast: torch.dtype | None
    default_dtype: torch.dtype
    default_device: torch.device

    @classmethod
    def current(cls, device_type: str) -> Settings:
        is_on = torch.is_autocast_enabled(device_type)
        autocast = torch.get_autocast_dtype(device_type) if is_on else None
        return cls(autocast, torch.get_default_dtype(), torch.get_default_device())

    @contextlib.contextmanager
    def applied(self, device_type: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.autocast or torch.is_autocast_enabled(device_type):
                enabled = self.autocast is not None
                stack.enter_context(torch.autocast(device_type, self.autocast, enabled, False))
            if self.default_dtype != (before := torch.get_default_dtype()):
                stack.callback(torch.set_default_dtype, before)
                torch.set_default_dtype(self.default_dtype)
            if self.default_device != torch.get_default_device():
                stack.enter_context(self.default_device)
            yield


PLAIN_SETTINGS = Settings(None, torch.float32, torch.device("cpu"))


@dataclass
class Pair:
    name: str
    sides: Mapping[str, Side]
    """By role: "kernel", and "reference" if there is one."""
    example: Mapping[str, Any]
    device: str
    settings: Settings = PLAIN_SETTINGS
    grad_enabled: bool = True
    notes: list[str] = field(default_factory=list)

    def function(self, role: str) -> Function:
        """Takes a declaration's inputs by keyword. The other numbers are the example's."""
        side, device_type = self.sides[role], self.device.partition(":")[0]

        def call(**inputs: Any) -> Any:
            with self.settings.applied(device_type):
                return side.run({**self.example, **inputs})

        return call

    @property
    def functions(self) -> list[Function]:
        return [side.call[0] for side in self.sides.values()]


def pair_of(
    kernel: Function, reference: Function | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Pair, Evidence]:
    """Takes the example call apart. Neither function is called."""
    functions = {"kernel": kernel} | ({} if reference is None else {"reference": reference})
    for role, function in functions.items():
        if not callable(function):
            raise UsageError(f"the {role} must be callable, not a {type(function).__name__}")
    for name in kwargs.keys() - {key for f in functions.values() for key in accepted(f, kwargs)}:
        raise UsageError(f"neither the kernel nor the reference takes an argument {name!r}")
    arguments, notes = Arguments(), list[str]()
    names = max(map(positional_names, functions.values()), key=lambda n: min(len(n), len(args)))
    template = arguments.template(names, args, kwargs)
    sides = {role: Side(function, *template) for role, function in functions.items()}
    parameters, buffers = _share_state(sides, arguments, notes)
    tensors = [value for value in arguments.values.values() if isinstance(value, torch.Tensor)]
    sizes = {size for tensor in tensors for size in tensor.shape}
    device, grad = device_of(arguments.values), torch.is_grad_enabled()
    things = [*functions.values(), *(x for x in tree_leaves(template) if not isinstance(x, Slot))]
    fixed = sizes_held(things, sizes)
    evidence = Evidence(
        [observe(arguments.values, grad)], fixed | arguments.tied_to_lists(), parameters, buffers
    )
    if held := sorted(size for size in sizes.intersection(evidence.fixed) if size > 1):
        notes.append(f"sizes {held} stay fixed, since the functions or arguments hold them")
    lifted = {id(side.tensors()[path]) for side in sides.values() for path in side.state}
    for name, part in dict(captured(kernel)).items() if grad else ():
        if isinstance(part, torch.Tensor) and part.requires_grad and id(part) not in lifted:
            notes.append(f"the gradient of {name} is not checked; pass it as an argument")
    example = {
        name: value.detach() if isinstance(value, torch.Tensor) else value
        for name, value in arguments.values.items()
    }
    settings = Settings.current(device.partition(":")[0])
    return Pair(name_of(kernel), sides, example, device, settings, grad, notes), evidence


def name_of(function: Any) -> str:
    function = getattr(function, "func", None) or getattr(function, "_init_fn", function)
    function = getattr(function, "overloadpacket", function)
    if getattr(function, "__name__", "") in ("apply", "forward", "__call__"):
        function = getattr(function, "__self__", function)
    name = getattr(function, "__name__", None) or type(function).__name__
    if name == "forward":
        name = function.__qualname__.split(".")[-2:][0]
    return name if name.isidentifier() and name.isascii() else "kernel"


def device_of(values: Mapping[str, Any]) -> str:
    devices = {str(value.device) for value in values.values() if isinstance(value, torch.Tensor)}
    if not devices:
        raise UsageError("the example call has no tensor; pass the kernel's inputs as arguments")
    if len(devices) > 1 or not (device := devices.pop()).startswith(("cpu", "cuda")):
        raise UsageError(
            "the example's tensors must all be on the CPU or on one CUDA device;"
            " bind any other with functools.partial"
        )
    return device


def _share_state(
    sides: Mapping[str, Side], arguments: Arguments, notes: list[str]
) -> tuple[list[str], list[str]]:
    """Makes inputs of the parameters and buffers that both sides have. Returns their names."""
    kernel, reference = sides["kernel"], sides.get("reference", sides["kernel"])
    ours, theirs = kernel.tensors(), reference.tensors()
    parameters, buffers = list[str](), list[str]()
    for same_name, same_values in ((True, True), (False, True), (True, False)):
        for path, tensor in ours.items():
            matches = [
                other
                for other, value in theirs.items()
                if other not in reference.state and value.shape == tensor.shape
                if value.dtype == tensor.dtype and (not same_name or other == path)
                if not same_values or torch.equal(value, tensor)
            ]
            if path in kernel.state or not matches:
                continue
            name = arguments.slot(path.split(".", 2)[2], theirs[matches[0]]).name
            kernel.state[path] = reference.state[matches[0]] = name
            (parameters if isinstance(tensor, nn.Parameter) else buffers).append(name)
            if not same_values:
                notes.append(f"the modules' {name} differ, so both get the reference's")
    return parameters, buffers
