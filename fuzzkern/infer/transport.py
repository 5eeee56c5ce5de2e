"""Copies a pair, closures included, to a new process, for a caller that cannot be forked.

What has a name in a module is imported there again. Lambdas, local functions and classes, and
what the main script defines, go by value. The bytes never leave the caller's private folder.
"""

from __future__ import annotations

import importlib.util
import io
import marshal
import os
import pickle
import pkgutil
import sys
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fuzzkern.fuzzer.builtin_engine import nested_code
from fuzzkern.harness.loading import is_user_code
from fuzzkern.infer.pair import Pair
from fuzzkern.runtime.backend import kernel_source
from fuzzkern.runtime.reach import reach

_WORKERS_OWN = ("TRITON_INTERPRET", "TRITON_CACHE_DIR", "CUDA_VISIBLE_DEVICES", "FUZZKERN_ANCES")
_MADE_ANEW = ("__dict__", "__weakref__", "_abc_impl", "_backward_cls")
"""Attributes that a class gets when it is created."""
_FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__annotations__", "__qualname__", "__dict__")
_SCRIPT_GLOBALS: dict[str, Any] = {"__name__": "__main__"}


class NotTransportable(Exception):
    """A new process would not run what the caller would."""


def pack(pair: Pair) -> bytes:
    process = (sys.path, os.getcwd(), dict(os.environ), _switches())
    stream = io.BytesIO()
    try:
        pickle.dump(process, stream)
        modules = [(module, _constants(module), _functions(module)) for module in _modules(pair)]
        _Pickler(stream).dump((pair, modules))
    except Exception as error:
        raise NotTransportable(f"{type(error).__name__}: {error}") from error
    return stream.getvalue()


def unpack(data: bytes) -> Pair:
    stream = io.BytesIO(data)
    try:
        sys.path[:], folder, environment, switches = pickle.load(stream)
        os.chdir(folder)
        for name in (name for name in {*os.environ} if not name.startswith(_WORKERS_OWN)):
            del os.environ[name]
        os.environ.update({k: v for k, v in environment.items() if not k.startswith(_WORKERS_OWN)})
        pair, modules = pickle.load(stream)
    except BaseException as error:  # A test's module may skip itself, or exit.
        raise NotTransportable(f"{type(error).__name__}: {error}") from error
    for module, constants, functions in modules:
        vars(module).update(constants)
        for name, _ in _functions(module).items() - functions.items():
            raise NotTransportable(f"{module.__name__}.{name} has been patched")
    _set_switches(*switches)
    return pair


def _switches() -> tuple[str, bool, bool]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, deterministic
    except RuntimeError as error:  # They were set through `fp32_precision`.
        raise NotTransportable(str(error)) from error


def _set_switches(precision: str, cudnn_tf32: bool, deterministic: bool) -> None:
    torch.set_float32_matmul_precision(precision)
    torch.backends.cudnn.allow_tf32 = cudnn_tf32
    torch._C._set_deterministic_algorithms(deterministic, warn_only=True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)


def _modules(pair: Pair) -> list[ModuleType]:
    """Those that the pair's code comes from or names. Rewritten assertions name pytest's."""
    files = reach(pair.functions).files
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and vars(module).get("__file__") in files
        if _is_importable(name) and not name.startswith(("_pytest", "pytest", "pluggy"))
    ]


def _constants(module: ModuleType) -> dict[str, Any]:
    """The module's numbers and flags, which a test may have patched."""
    plain = (bool, int, float, str)
    return {k: v for k, v in vars(module).items() if type(v) in plain and not k.startswith("__")}


def _functions(module: ModuleType) -> dict[str, str]:
    """Which function each name in the module, or in one of its classes, stands for."""
    members = dict(vars(module))
    for name, kind in vars(module).items():
        if issubclass(type(kind), type) and kind.__module__ == module.__name__:
            members |= {f"{name}.{key}": member for key, member in vars(kind).items()}
    return {name: f.__code__.co_qualname for name, f in members.items() if type(f) is FunctionType}


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, ModuleType):
            if not _is_importable(thing.__name__):
                raise pickle.PicklingError(f"the module {thing.__name__} cannot be imported again")
            return _module, (thing.__name__, vars(thing).get("__file__"))
        if type(thing) in (torch.Tensor, torch.nn.Parameter):  # Plain pickling loses float8.
            torch.save(thing, saved := io.BytesIO())
            return _tensor, (saved.getvalue(),)
        if isinstance(thing, CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        if isinstance(thing, CellType):
            return _cell, (), [thing.cell_contents], None, None, _fill_cell
        if isinstance(thing, staticmethod | classmethod):
            return type(thing), (thing.__func__,)
        if isinstance(thing, property):
            return property, (thing.fget, thing.fset, thing.fdel)
        if isinstance(thing, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return pkgutil.resolve_name, (f"torch:ops.{thing}",)
        source = kernel_source(thing)
        if not (source or isinstance(thing, FunctionType | type)):
            return NotImplemented
        named = source[0] if source else thing
        if _is_importable(named.__module__) and _looked_up(named) is thing:
            file = vars(sys.modules[named.__module__]).get("__file__") or ""
            by_file = (_member, (sys.modules[named.__module__], named.__qualname__))
            return by_file if source or is_user_code(file) else NotImplemented
        if source:
            return _kernel_by_value(thing)
        return _function_by_value(thing) if isinstance(thing, FunctionType) else _class(thing)


def _tensor(saved: bytes) -> torch.Tensor:
    return torch.load(io.BytesIO(saved), weights_only=True)


def _is_importable(name: str) -> bool:
    return name != "__main__" and name in sys.modules


def _looked_up(named: Any) -> Any:
    try:
        return _member(sys.modules[named.__module__], named.__qualname__)
    except AttributeError:
        return None


def _member(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner


def _module(name: str, file: str | None) -> ModuleType:
    """Imports by name or else, as pytest may have done, from the file."""
    try:
        module = importlib.import_module(name)
        if file is None or vars(module).get("__file__") == file:
            return module
    except ModuleNotFoundError as error:
        if not name.startswith(error.name or "?"):
            raise
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader, f"cannot import {name}"
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _function_by_value(function: FunctionType) -> tuple[Any, ...]:
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    if home and (not _is_importable(home.__name__) or vars(home) is not function.__globals__):
        home = None
    names = {name for code in nested_code(function.__code__) for name in code.co_names}
    names = {name for name in names if not home or name.startswith("@")}  # pytest's own.
    used = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    state = {name: getattr(function, name) for name in _FUNCTION_STATE}
    arguments = function.__code__, home, function.__name__, function.__closure__
    return _function, arguments, (used, state), None, None, _fill_function


def _function(code: CodeType, home: ModuleType | None, name: str, closure: Any) -> FunctionType:
    return FunctionType(code, vars(home) if home else _SCRIPT_GLOBALS, name, None, closure)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    function.__globals__.update(state[0])
    _set_attributes(function, state[1])


def _cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: list[Any]) -> None:
    (cell.cell_contents,) = contents


def _class(kind: type) -> Any:
    if "<locals>" not in kind.__qualname__ and kind.__module__ != "__main__":
        return NotImplemented
    members = {name: value for name, value in vars(kind).items() if name not in _MADE_ANEW}
    return type(kind), (kind.__name__, kind.__bases__, {}), members, None, None, _set_attributes


def _set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _kernel_by_value(kernel: Any) -> Any:
    """A Triton function is decorated again, in that process's mode. Its wrappers are plain data."""
    if not isinstance(kernel.fn, FunctionType):
        return NotImplemented
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    options = getattr(kernel, "kwargs", None) or vars(kernel)
    return _jit, (kernel.fn, {name: options[name] for name in names if name in options})


def _jit(function: FunctionType, options: dict[str, Any]) -> Any:
    import triton

    return triton.jit(function, **options)
