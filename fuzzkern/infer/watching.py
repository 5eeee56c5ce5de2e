"""Tells of each call of a function, by whatever name or alias a program reaches it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch.overrides import TorchFunctionMode

from fuzzkern.errors import UsageError

OnCall = Callable[[Sequence[Any], Mapping[str, Any]], None]
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, CustomOpDef)


def plain_form(function: Any) -> tuple[Any, Any]:
    """What a harness calls, and the object whose calls alone are wanted, if any.

    A module or a bound method becomes its class's function, whose first argument is the object.
    """
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        return function.apply, None
    if isinstance(function, type) and issubclass(function, torch.nn.Module):
        return function.forward, None
    function = function.forward if isinstance(function, torch.nn.Module) else function
    if isinstance(function, MethodType) and not isinstance(function.__self__, type):
        return function.__func__, function.__self__
    is_torchs = isinstance(function, BuiltinFunctionType) and "torch" in (function.__module__ or "")
    if is_torchs or isinstance(function, (FunctionType, MethodType, *OPERATORS)):
        return function, None
    raise UsageError(
        f"cannot watch the calls of a {type(function).__name__}; record the Python function that"
        " calls it, an autograd.Function, a module or a torch.library operator"
    )


def watching(function: Any, owner: Any, on_call: OnCall) -> contextlib.AbstractContextManager[Any]:
    """For the results of `plain_form`. `on_call` gets the arguments before the call is made."""
    if not isinstance(function, FunctionType | MethodType):
        return _OperatorWatch(function, on_call)
    is_bound = isinstance(function, MethodType)
    first = getattr(function, "__self__", owner)

    def filtered(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if first is None or (args and args[0] is first):
            on_call(args[is_bound:], kwargs)

    plain: Any = getattr(function, "__func__", function)
    return _diverted(plain, filtered)


@contextlib.contextmanager
def _diverted(function: FunctionType, on_call: OnCall) -> Iterator[None]:
    """Replaces the function's code, which every reference to the function shares."""
    code = function.__code__
    original = FunctionType(code, function.__globals__, None, None, function.__closure__)
    original.__defaults__, original.__kwdefaults__ = function.__defaults__, function.__kwdefaults__

    def hook(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            on_call(args, kwargs)
        return original(*args, **kwargs)

    # New code must have as many free variables as the function has cells.
    cells = "".join(f"cell{at}, " for at in range(len(code.co_freevars)))
    source = (
        f"def outer({cells}):\n"
        f"    def diverted(*args, **kwargs):\n"
        f"        ({cells}) if not (hook := 'HOOK') else None\n"
        f"        return hook(args, kwargs)"
    )
    template = compile(source, "<fk.record>", "exec")
    while template.co_name != "diverted":
        template = next(filter(inspect.iscode, template.co_consts))
    constants = tuple(hook if constant == "HOOK" else constant for constant in template.co_consts)
    with contextlib.ExitStack() as stack:
        if "__signature__" not in vars(function):
            vars(function)["__signature__"] = inspect.signature(function)
            stack.callback(vars(function).pop, "__signature__")
        stack.callback(setattr, function, "__code__", code)
        function.__code__ = template.replace(co_consts=constants)
        yield


class _OperatorWatch(TorchFunctionMode):
    def __init__(self, operator: Any, on_call: OnCall) -> None:
        super().__init__()
        self._operator, self._on_call = _packet(operator), on_call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _packet(func) is self._operator and not torch.compiler.is_compiling():
            self._on_call(args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _packet(operator: Any) -> Any:
    overload = operator._opoverload if isinstance(operator, CustomOpDef) else operator
    return overload.overloadpacket if isinstance(overload, torch._ops.OpOverload) else overload
