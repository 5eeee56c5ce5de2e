"""Triton as it behaves on a GPU that is not there: launches compile and load, but do not run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from fuzzkern.backends.triton import autotune, cache
from fuzzkern.backends.triton.fake_driver import fake_driver
from fuzzkern.backends.triton.grid import EMPTY, Grid, checked_grid
from fuzzkern.backends.triton.offline.builds import Build
from fuzzkern.model.architectures import Architecture
from fuzzkern.model.trace import NeedsCompile, Overrun, Trace, Unrunnable
from fuzzkern.runtime.backend import current_trace, tracing


class Failure(NamedTuple):
    """A launch that the card would refuse."""

    build: Build
    overrun: Overrun | None
    """None if it does not compile."""


@dataclass
class Launches:
    """How launches behave inside `recording` (the first fields), and what they did (the rest)."""

    strict: bool = True
    """Wait for each compile, and raise what the card would. Otherwise only start it."""
    every_config: bool = False
    may_compile: Callable[[Build], bool] = lambda build: True
    execute: Callable[[Build, Grid, Sequence[Any]], None] | None = None
    """Without it, kernels are only loaded."""

    seen: list[list[Build]] = field(default_factory=list)
    """For each launch, the builds that it had to choose from."""
    raised: list[tuple[Exception, Failure]] = field(default_factory=list)


_current = Launches()


@contextmanager
def recording(launches: Launches) -> Iterator[Launches]:
    global _current
    outer, _current = _current, launches
    try:
        yield launches
    finally:
        _current = outer


def install(architecture: Architecture) -> None:
    """Makes every launch compile for `architecture`, for good. It excludes the usual hooks."""
    triton.runtime.driver.set_active(fake_driver(architecture, torch.device("cuda", 0)))
    cache.steady_keys()  # So that a build is the one that a search on the card uses.
    do_compile = JITFunction._do_compile

    def stand_in(src: Any, target: Any, options: dict[str, Any], _env_vars: Any = None) -> Any:
        return _Kernel(Build(src, target, options, architecture))

    def compile(function: Any, *args: Any, **kwargs: Any) -> Any:
        function.compile = stand_in
        return do_compile(function, *args, **kwargs)

    JITFunction._do_compile = compile
    Autotuner.run = _tune


def self_test() -> None:
    """Raises Unrunnable if the toolchain lacks the architecture, so that no kernel is blamed."""
    with recording(Launches(strict=False)) as launches:
        triton.jit(_nothing)[(1,)]()
    if not launches.seen:
        raise Unrunnable(f"fuzzkern cannot compile with no GPU in Triton {triton.__version__}")
    if error := launches.seen[0][0].compile_error:
        raise Unrunnable(f"Triton {triton.__version__} cannot compile an empty kernel: {error}")


def _nothing() -> None:
    pass


def _tune(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Replaces `Autotuner.run`. It records one launch, however many configs it tries."""
    choices: list[Build] = []
    position, count = 0, int(_current.every_config)
    while position < count:
        trace = Trace(config=position, compiling=current_trace().compiling)
        with recording(Launches(strict=False)) as one, tracing(trace):
            autotune.run(tuner, *args, **kwargs)
        choices += (build for builds in one.seen for build in builds)
        position, count = position + 1, trace.config_count
    before = len(_current.seen)
    try:
        for build in choices if _current.strict else ():
            if _stops_the_tuner(build):
                _load(build)  # The real autotuner tries every config, and stops at this one.
        return autotune.run(tuner, *args, **kwargs)
    finally:
        choices += (build for builds in _current.seen[before:] for build in builds)
        _current.seen[before:] = [list(dict.fromkeys(choices))] if choices else []


def _stops_the_tuner(build: Build) -> bool:
    return not isinstance(build.exception(), (*autotune.SKIPPED, type(None)))


def is_doomed(choices: Sequence[Build]) -> bool:
    """Whether a launch with these builds to choose from fails."""
    return all(build.exception() for build in choices) or any(map(_stops_the_tuner, choices))


def _load(build: Build) -> None:
    if not _current.may_compile(build):
        raise NeedsCompile(build.name, build.entry.key)
    _current.seen.append([build])
    build.start()
    if _current.strict and (error := build.exception()):
        _current.raised.append((error, Failure(build, build.overrun)))
        raise error


class _Kernel:
    """What Triton and launchers use of a `CompiledKernel`."""

    function = packed_metadata = None

    def __init__(self, build: Build) -> None:
        self._build, self.src, self.name, self.hash = build, build.src, build.name, build.entry.key

    def launch_metadata(self, *args: Any) -> None:
        return None

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        self[x, y, z](*rest[6:])  # After the stream, the function, two metadata and two hooks.

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        def launch(*values: Any, stream: object = None) -> None:
            _load(self._build)
            if _current.execute is None:
                return
            try:
                size = checked_grid(grid, self.name, trace := Trace())
            except RuntimeError as error:
                _current.raised.append((error, Failure(self._build, trace.overrun)))
                raise
            if size != EMPTY:
                _current.execute(self._build, size, values)

        return launch

    def _init_handles(self) -> None:
        _load(self._build)

    @property
    def n_regs(self) -> int:
        return usage.registers if (usage := self._build.usage) else 0

    @property
    def n_spills(self) -> int:
        return usage.spill_bytes // 4 if (usage := self._build.usage) else 0

    @property
    def metadata(self) -> Any:
        return self._compiled.metadata

    @property
    def asm(self) -> Any:
        return self._compiled.asm

    @functools.cached_property
    def _compiled(self) -> Any:
        if self._build.usage is None:
            _load(self._build)
        return self._build.entry.compile()  # From the disk cache.
