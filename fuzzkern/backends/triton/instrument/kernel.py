"""Compiles the instrumented kernel: the same types and constants, plus probes and parameters."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import hashlib
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler.compiler import ASTSource
from triton.runtime import driver

from fuzzkern.backends.triton import cache, hints, sites, source
from fuzzkern.backends.triton.instrument.generator import Probes, probing
from fuzzkern.backends.triton.instrument.layout import PARAMETERS, WORDS_A_NODE
from fuzzkern.backends.triton.instrument.link import link
from fuzzkern.backends.triton.instrument.warps import warps_for
from fuzzkern.backends.triton.wrappers import kernel_id
from fuzzkern.model.formulas import Formulas, formulas_of
from fuzzkern.model.layouts import rounded_up
from fuzzkern.model.trace import KernelId
from fuzzkern.runtime import formula_reader
from fuzzkern.runtime.backend import current_trace
from fuzzkern.runtime.forks import Fork, ForkDied
from fuzzkern.runtime.timing import untimed

TreePath = tuple[int, ...]

COMPILE_SECONDS = 120
"""After this the kernel goes without probes. One that is unrolled far can take much longer."""


@dataclass(frozen=True, eq=False)
class InstrumentedKernel:
    id: KernelId
    kernel: Any
    features: list[str]
    accesses: list[tuple[Any, int, str, int]]
    promises: list[tuple[str, bool, str, int]]
    pointers: list[tuple[str, TreePath]]
    """Each pointer's parameter, and its position among the arguments and within any tuples."""
    formulas: list[Formulas]

    @functools.cached_property
    def words_at(self) -> int:
        """The offset of its words from its flags."""
        return rounded_up(len(self.features), 8)

    @functools.cached_property
    def size(self) -> int:
        """The bytes that its flags and its words take."""
        return self.words_at + 8 * WORDS_A_NODE * sum(len(each.nodes) for each in self.formulas)


def instrumented_kernel(plain: Any) -> InstrumentedKernel | str:
    """Returns the instrumented kernel, loaded on the device, or else why there is none."""
    if not hasattr(plain, "fuzzkern_instrumented"):
        try:
            with cache.remembering_refusal(plain):
                plain.fuzzkern_instrumented = _build(plain)
        except Exception as error:
            plain.fuzzkern_instrumented = cache.reason(error)
    return plain.fuzzkern_instrumented


def give_up(plain: Any, why: str) -> None:
    """Makes processes that have not yet loaded the instrumented kernel do without it."""
    entry_of(plain.src, plain.metadata.target, plain.fuzzkern_options)[0].give_up(why)


def compile_both(src: Any, target: Any, options: dict[str, Any], _env_vars: Any = None) -> Any:
    """`cache.compile`, while a fork compiles the instrumented kernel into the disk cache."""

    def in_fork() -> None:
        gc.disable()  # A finaliser might call CUDA, which does not survive a fork.
        kernel = entry.compile()
        driver.active.launcher_cls(kernel.src, kernel.metadata)

    fork = None
    with contextlib.suppress(Exception):  # `_build` meets the same error, and reports it.
        has_room = current_trace().may_compile and len(os.sched_getaffinity(0)) > 1
        if has_room and not obstacle(src.fn, options):
            if not (entry := entry_of(src, target, options)[0]).is_settled():
                fork = Fork(in_fork, COMPILE_SECONDS)
    try:
        kernel = cache.compile(src, target, options, _env_vars)
        if fork:  # Triton 3.6 compiles this in C, which need not wait for the fork.
            with contextlib.suppress(Exception):  # The launch meets the same error.
                driver.active.launcher_cls(kernel.src, kernel.metadata)
        return kernel
    finally:
        if fork:
            _await(fork, entry)


def _await(fork: Fork, entry: cache.Entry) -> None:
    try:
        fork.result()
    except ForkDied as death:
        if death.signal == signal.SIGALRM and not entry.is_settled():
            entry.give_up(f"its probes take over {COMPILE_SECONDS} s to compile")


def obstacle(function: Any, options: dict[str, Any]) -> str:
    """Why the kernel can have no instrumented build; empty if it can."""
    if function.is_gluon():
        return "Gluon kernels take no probes"
    if options.get("num_ctas", 1) > 1:
        return "a program that spans several blocks takes no probes"
    return ""


@untimed
def _build(plain: Any) -> InstrumentedKernel | str:
    function = plain.src.fn
    if why_not := obstacle(function, getattr(plain, "fuzzkern_options", {})):
        return why_not
    entry, pointers = entry_of(plain.src, plain.metadata.target, plain.fuzzkern_options)
    if failure := entry.failure():
        return failure
    kernel = entry.compile()
    kernel._init_handles()
    saved, here = kernel.metadata, function.fn.__code__.co_filename
    accesses, promises = (
        [(a, b, _moved(file, saved.fuzzkern_file[0], here), line) for a, b, file, line in placed]
        for placed in (saved.fuzzkern_accesses, saved.fuzzkern_promises)
    )
    formulas = [formulas_of(*each) for each in saved.fuzzkern_formulas]
    placed = saved.fuzzkern_features, accesses, promises, pointers, formulas
    return InstrumentedKernel(kernel_id(function), kernel, *placed)


def entry_of(
    plain: Any, target: Any, options: dict[str, Any]
) -> tuple[cache.Entry, list[tuple[str, TreePath]]]:
    """Returns the instrumented kernel's cache entry and pointers, given the plain one's source."""
    src = _Source(plain)
    # Triton hashes these before it compiles and saves them in the kernel's metadata afterwards, so
    # the lists, empty until then, come back from the disk cache filled.
    notes = {
        **get_cache_invalidating_env_vars(),
        "fuzzkern_version": _version(),
        "fuzzkern_lines": len(plain.fn.raw_src),
        "fuzzkern_file": src.file,
        "fuzzkern_features": src.probes.features,
        "fuzzkern_accesses": src.probes.accesses,
        "fuzzkern_promises": src.probes.promises,
        "fuzzkern_formulas": src.probes.formulas,
    }
    # Pipelining is slow to compile, and can abort the process on a loop with branches inside.
    return cache.Entry(src, target, {**options, "num_stages": 1}, notes), src.pointers


def _moved(file: str, old: str, new: str) -> str:
    """Where a file is now, if the kernel's own was `old` when compiled and is `new` here."""
    if old in (file, new):
        return new if file == old else file
    beside = os.path.relpath(file, os.path.dirname(old))
    moved = os.path.normpath(os.path.join(os.path.dirname(new), beside))
    return moved if os.path.exists(moved) else file


class _Source(ASTSource):
    def __init__(self, plain: Any) -> None:
        self.plain, self.probes = plain, Probes()
        self.file: list[str] = []
        self.pointers = [
            (name, path)
            for position, (name, kind) in enumerate(plain.signature.items())
            for path in _pointer_paths(kind, (position,))
        ]
        extents = [f"{part}{i}" for i in range(len(self.pointers)) for part in ("start", "size")]
        added = {f"fuzzkern_{name}": "i64" for name in (*PARAMETERS, *extents)}
        # The compiled function has a parameter for each name here, whether or not its source does.
        function = copy.copy(plain.fn)
        function.arg_names = [*function.arg_names, *added]
        # It is told nothing of alignment, so it serves all the kernels that differ only in that.
        super().__init__(function, plain.signature | added, plain.constants)

    def make_ir(self, target: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        self.file.append(self.fn.fn.__code__.co_filename)
        with probing(self.probes):
            module = super().make_ir(target, options, *args, **kwargs)
        link(module, self.probes, len(self.pointers))
        # Only now are its blocks known. The later stages read the same, frozen options.
        object.__setattr__(options, "num_warps", warps_for(module, self.probes, options))
        # The loaded kernel keeps its source, which must not keep the compiler's memory.
        self.probes = Probes()
        return module


def _pointer_paths(kind: Any, path: TreePath) -> Iterator[TreePath]:
    if isinstance(kind, tuple):
        for position, item in enumerate(kind):
            yield from _pointer_paths(item, (*path, position))
    elif kind.startswith("*"):
        yield path


@functools.cache
def _version() -> str:
    """Changes with the code that places probes, so that the cache holds no stale kernel."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    files += [Path(str(module.__file__)) for module in (hints, sites, source)]
    files += sorted(Path(formula_reader.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
