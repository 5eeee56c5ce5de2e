"""Compiling through Triton's disk cache, or refusing to if the trace forbids it."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import triton.compiler
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.runtime.cache import get_cache_key, get_cache_manager, triton_key
from triton.runtime.jit import DependenciesFinder

from fuzzkern.model.trace import NeedsCompile
from fuzzkern.runtime.backend import current_trace

# A compile that fails leaves nothing in the cache, so a process that may not compile would wait for
# it for ever. This file, in the kernel's own folder, holds the error and lets that process try.
_ATTEMPT = "fuzzkern-attempt.txt"
_LONGEST_NAME = 150
_LONGEST_REASON = 200

_refused: dict[str, Entry] = {}
_awaited: dict[Hashable, str] = {}


def warm_up() -> None:
    """Hashes all of Triton, as every cache key needs. That takes most of a second."""
    if not triton.knobs.runtime.interpret:
        triton_key()


@functools.cache
def steady_keys() -> None:
    """Makes a kernel's cache key the same in every process, as releases after 3.6 do.

    There it holds the global constants of a called function only if that was hashed earlier.
    """
    add_callee = DependenciesFinder._update_hash

    @functools.wraps(add_callee)
    def add(finder: Any, callee: Any) -> None:
        _ = callee.cache_key
        add_callee(finder, callee)

    DependenciesFinder._update_hash = add


def compile(src: Any, target: Any, options: dict[str, Any], _env_vars: Any = None) -> Any:
    """Stands in for `triton.compile` in a jit function."""
    variables = get_cache_invalidating_env_vars() if _env_vars is None else _env_vars
    kernel = Entry(src, target, options, variables).compile()
    kernel.fuzzkern_options = options
    return kernel


@contextlib.contextmanager
def remembering_refusal(request: Hashable) -> Iterator[None]:
    """If the same request was refused before, look at the disk without working out where again."""
    if request in _awaited:
        _refused[_awaited[request]].admit()
        del _awaited[request]
    try:
        yield
    except NeedsCompile as refusal:
        _awaited[request] = refusal.key
        raise


def refused(key: str) -> Entry:
    """The entry that raised `NeedsCompile` with this key."""
    return _refused[key]


def reason(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    # A CompilationError's text starts with the kernel's source.
    text = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {' '.join(text.split())}"[:_LONGEST_REASON]


class Entry:
    """One specialisation's place in the cache."""

    def __init__(
        self, src: Any, target: Any, options: dict[str, Any], variables: dict[str, Any]
    ) -> None:
        self.src, self.target, self.options, self._variables = src, target, options, variables
        backend = triton.compiler.make_backend(target)
        text = get_cache_key(src, backend, backend.parse_options(dict(options)), variables)
        self.key = hashlib.sha256(text.encode()).hexdigest()
        self._folder = get_cache_manager(self.key)

    def failure(self) -> str:
        """Why an earlier compile, in any process, failed."""
        return self.note(_ATTEMPT)

    def give_up(self, why: str) -> None:
        self.put_note(_ATTEMPT, why)

    def note(self, name: str) -> str:
        """A file of ours beside the kernel's; empty if there is none."""
        path = self._folder.get_file(name)
        return Path(path).read_text() if path else ""

    def put_note(self, name: str, text: str) -> None:
        self._folder.put(text, name, binary=False)

    def admit(self) -> None:
        if not (current_trace().may_compile or self.is_settled()):
            _refused[self.key] = self
            raise NeedsCompile(self.src.name, self.key)

    def compile(self) -> Any:
        self.admit()
        try:
            with self._alone():
                kernel = triton.compiler.compile(
                    self.src, self.target, self.options, _env_vars=self._variables
                )
        except Exception as error:
            self.give_up(reason(error))
            raise
        if kernel.hash != self.key:  # A plug-in has added to Triton's key.
            self.put_note(_ATTEMPT, "")
        return kernel

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """A process that wants what another is compiling waits for it, and leaves its core free."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, AttributeError):  # A cache that is no folder.
                folder = os.open(self._folder.cache_dir, os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
            yield

    def is_settled(self) -> bool:
        metadata = f"{self.src.name[:_LONGEST_NAME]}.json"
        compiled = metadata in (self._folder.get_group(metadata) or ())
        return compiled or self._folder.get_file(_ATTEMPT) is not None
