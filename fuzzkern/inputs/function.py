"""Calls a function in a declaration with the dims and inputs that its parameters name."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.base import BuildContext, HarnessFunctionRaised, Operand

CALL_SETTINGS = ("dtype", "device")
"""Names that give the working dtype and the device, unless a dim or an input has them."""


class Defaulted(str):
    """The name of a parameter that has a default, so that the harness need not declare it."""


def needs_of(function: Callable[..., Any], role: str) -> tuple[str, ...]:
    """The function's parameters, for `InputType.needs`. `fk.target` checks the names.

    They may be dims as well as inputs. `role`, such as "dead", names the function in errors.
    """
    if not callable(function):
        raise HarnessError(f"{role} must be a function, not {function!r}")
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise HarnessError(
            f"{role} must name its parameters: wrap {function!r} in a lambda"
        ) from None
    names = []
    for parameter in parameters:
        required = parameter.default is parameter.empty
        if parameter.kind is parameter.POSITIONAL_ONLY and required:
            raise HarnessError(f"{role} must take {parameter.name!r} by keyword")
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            names.append(parameter.name if required else Defaulted(parameter.name))
    return tuple(names)


def call(function: Callable[..., Any], role: str, context: BuildContext) -> Any:
    """The function's result. If it raises, the case is invalid and the harness is blamed.

    A dim wins over an input of the same name, and `**kwargs` gets every dim. Tensors are copies.
    The function's own tensors default to the call's device, and its random numbers follow the
    case's seed.
    """
    import torch

    case, parameters = context.case, inspect.signature(function).parameters
    settings = {"dtype": getattr(torch, case.dtype), "device": torch.device(context.device)}
    known = {**settings, **context.built, **case.dims}
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    names = [*(case.dims if takes_all else ()), *needs_of(function, role)]
    arguments = {name: _value(known[name]) for name in names if name in known}
    with _on_device(context.device, case.seed_for(context.name)):
        try:
            return function(**arguments)
        except Exception as error:
            raise HarnessFunctionRaised(f"{role} function of {context.name}") from error


def _value(argument: Any) -> Any:
    """A built argument with each operand as a contiguous tensor."""
    import torch

    if type(argument) in (list, tuple):
        return type(argument)(map(_value, argument))
    if not isinstance(argument, Operand):
        return argument
    copy = argument.values.clone(memory_format=torch.contiguous_format)
    # A derived stride must be the kernel's, and a copy with those strides may take gigabytes.
    vars(copy)["stride"] = torch.empty_strided(copy.shape, argument.strides, device="meta").stride
    return copy


@contextlib.contextmanager
def _on_device(name: str, seed: int) -> Iterator[None]:
    """Makes the device the default one and seeds its generator, until the block ends."""
    import torch

    device, generators = torch.device(name), [torch.default_generator]
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            current = torch.cuda.current_device()  # This also creates the generators.
            index = current if device.index is None else device.index
            generators.append(torch.cuda.default_generators[index])
            stack.enter_context(device)
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield
