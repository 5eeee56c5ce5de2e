"""Describes a build that a search may not wait for, and compiles it from that in another process.

That process needs no tensors and no CUDA context. It works out the build's cache key for itself,
and declines unless the keys agree, so it never compiles anything but what the launch would have.
"""

from __future__ import annotations

import contextlib
import importlib
import signal
from collections.abc import Iterator
from typing import Any

import triton.language as tl
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from fuzzkern.backends.triton import cache, specialisation
from fuzzkern.backends.triton.instrument import kernel as instrumenter
from fuzzkern.backends.triton.wrappers import jit_function
from fuzzkern.model.builds import MissingBuild
from fuzzkern.model.trace import NeedsCompile
from fuzzkern.runtime.backend import current_trace

_SEQUENCES = {"tuple": tuple, "list": list}
_described: dict[tuple[str, bool], list[MissingBuild]] = {}


@contextlib.contextmanager
def describing_refusal() -> Iterator[None]:
    """Adds to a `NeedsCompile` the builds that its launch needs: plain, instrumented or both."""
    try:
        yield
    except NeedsCompile as refusal:
        request = refusal.key, current_trace().probed
        if request not in _described:
            _described[request] = _needed(cache.refused(refusal.key), probed=request[1])
        refusal.builds = _described[request]
        raise


def _needed(refused: cache.Entry, probed: bool) -> list[MissingBuild]:
    """The instrumented build comes first, as it takes longer."""
    plain = getattr(refused.src, "plain", refused.src)
    entries = [refused]
    if probed and plain is refused.src and not instrumenter.obstacle(plain.fn, refused.options):
        with contextlib.suppress(Exception):  # The launch meets the same error, and reports it.
            entries.insert(0, instrumenter.entry_of(plain, refused.target, refused.options)[0])
    paths, hints = specialisation.traits(plain, refused.options)
    return [
        MissingBuild(key=entry.key, paths=paths, hints=hints, source=_source(plain, entry))
        for entry in entries
    ]


def _source(plain: Any, entry: cache.Entry) -> dict[str, Any] | None:
    if type(plain) is not ASTSource:  # Gluon has its own.
        return None
    parts = plain.fn, plain.signature, plain.constants, plain.attrs
    try:
        return {
            "kernel": _encoded(parts),
            "options": _encoded(entry.options),
            "target": vars(entry.target),
            "instrumented": entry.src is not plain,
        }
    except TypeError:
        return None


def compile_build(build: MissingBuild) -> bool:
    """Puts the build, or the reason that it fails, into the cache. False if it cannot be done here.

    The process ends of SIGALRM if an instrumented build takes too long.
    """
    source = build["source"]
    assert source is not None
    target = GPUTarget(**source["target"])
    # A kernel may ask what it is compiled for, and this process has chosen no device.
    driver.active.get_current_target = lambda: target
    try:
        plain, options = ASTSource(*_decoded(source["kernel"])), _decoded(source["options"])
        if source["instrumented"]:
            entry = instrumenter.entry_of(plain, target, options)[0]
        else:
            entry = cache.Entry(plain, target, options, get_cache_invalidating_env_vars())
    except Exception:  # Its module does not import, say, until the launcher has run.
        return False
    if entry.key != build["key"]:
        return False
    signal.alarm(instrumenter.COMPILE_SECONDS if source["instrumented"] else 0)
    with contextlib.suppress(Exception):  # The entry keeps the error for the search to meet.
        if not entry.failure():
            kernel = entry.compile()
            driver.active.launcher_cls(kernel.src, kernel.metadata)  # Triton 3.6 compiles it in C.
    signal.alarm(0)
    return entry.is_settled()


def _encoded(value: Any) -> Any:
    """The value as JSON. Raises TypeError for one that could not be made again from that."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _SEQUENCES.values():
        return [kind.__name__, *map(_encoded, value)]
    if kind is dict:
        return ["dict", *map(_encoded, value.items())]
    if kind is tl.constexpr:
        return ["constexpr", _encoded(value.value)]
    if kind is tl.dtype:
        return ["dtype", value.name]
    if isinstance(value, JITFunction):
        function = value.fn
        return ["jit", function.__module__, function.__qualname__, function.__code__.co_firstlineno]
    raise TypeError(kind)


def _decoded(data: Any) -> Any:
    match data:
        case ["dict", *items]:
            return dict(map(_decoded, items))
        case ["constexpr", value]:
            return tl.constexpr(_decoded(value))
        case ["dtype", name]:  # Triton's own object, since a kernel may compare with `is`.
            return next(v for v in vars(tl).values() if type(v) is tl.dtype and v.name == name)
        case ["jit", module, name, line]:
            return _find(module, name, line)
        case [kind, *items]:
            return _SEQUENCES[kind](map(_decoded, items))
    return data


def _find(module: str, name: str, line: int) -> Any:
    """The jit function, under whatever name and wrappers its module has it."""
    members = map(jit_function, list(vars(importlib.import_module(module)).values()))
    found = {
        id(jit): jit
        for jit in members
        if jit and (jit.fn.__qualname__, jit.fn.__code__.co_firstlineno) == (name, line)
    }
    if len(found) != 1:  # Made inside a function, or several times from one source.
        raise LookupError(name)
    return found.popitem()[1]
