"""Compiling a kernel's twin: the same specialisation, with probes and more parameters."""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler.compiler import ASTSource

from fuzzkern.execution.triton import cache, sites, source
from fuzzkern.execution.triton.probes.generator import Probes, probing
from fuzzkern.execution.triton.probes.layout import PARAMETERS
from fuzzkern.execution.triton.probes.link import link
from fuzzkern.execution.triton.timing import untimed

TreePath = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Twin:
    name: str
    kernel: Any
    features: list[str]
    accesses: list[tuple[Any, int, str, int]]
    pointers: list[tuple[str, TreePath]]
    """Each pointer's parameter, and its position among the arguments and within any tuples."""


def twin_of(plain: Any) -> Twin | str:
    """A compiled kernel's twin, loaded on the device, or else why it has none."""
    if not hasattr(plain, "fuzzkern_twin"):
        try:
            with cache.remembering_refusal(plain):
                plain.fuzzkern_twin = _build(plain)
        except Exception as error:
            plain.fuzzkern_twin = cache.reason(error)
    return plain.fuzzkern_twin


@untimed
def _build(plain: Any) -> Twin | str:
    function = plain.src.fn
    if function.is_gluon():
        return "Gluon kernels take no probes"
    if plain.metadata.num_ctas > 1:
        return "a program that spans several blocks takes no probes"
    src = _Source(plain.src)
    # Triton hashes these before it compiles and saves them in the kernel's metadata afterwards, so
    # the lists, empty until then, come back from the disk cache filled.
    notes = {
        **get_cache_invalidating_env_vars(),
        "fuzzkern_version": _version(),
        "fuzzkern_source": [function.fn.__code__.co_filename, len(function.raw_src)],
        "fuzzkern_features": src.probes.features,
        "fuzzkern_accesses": src.probes.accesses,
    }
    # Pipelining is slow to compile, and can abort the process on a loop with branches inside.
    options = {**plain.fuzzkern_options, "num_stages": 1}
    entry = cache.Entry(src, plain.metadata.target, options, notes)
    if failure := entry.failure():
        return failure
    kernel = entry.compile()
    kernel._init_handles()
    saved = kernel.metadata
    return Twin(
        function.__name__, kernel, saved.fuzzkern_features, saved.fuzzkern_accesses, src.pointers
    )


class _Source(ASTSource):
    def __init__(self, plain: Any) -> None:
        self.probes = Probes()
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
        super().__init__(function, plain.signature | added, plain.constants, plain.attrs)

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with probing(self.probes):
            module = super().make_ir(*args, **kwargs)
        link(module, self.probes, len(self.pointers))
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
    """Changes with the code that places probes, so that the cache holds no stale twins."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    files += [Path(str(module.__file__)) for module in (sites, source)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
