"""Compiling one specialisation with no GPU, and reading what it needs from the binary.

Each compile runs in a fork: several can run at once, and LLVM may abort or keep its memory.
"""

from __future__ import annotations

import functools
import json
import math
import os
import re
import signal
import subprocess
from collections import deque
from collections.abc import Hashable
from dataclasses import asdict
from typing import Any

import torch
import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from fuzzkern.backends.triton import cache
from fuzzkern.model.architectures import WARP_SIZE, Architecture
from fuzzkern.model.trace import Overrun, Unrunnable
from fuzzkern.model.usage import Usage
from fuzzkern.runtime.forks import Fork, ForkDied
from fuzzkern.runtime.timing import untimed

_USAGE = "fuzzkern-usage-2.json"
_COMPILE_SECONDS = 900
_MOST_AT_ONCE = 16
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGFPE, signal.SIGILL)
_FRONT_END = (CompileTimeAssertionFailure, CompilationError)
_RESOURCES = {"shared": "shared memory", "tmem": "tensor memory"}
_DIAGNOSTIC = re.compile(r"(?:error\s*:|fatal\s*:|ERROR:|Assertion) *(.{1,200})")
_INDEX_TYPES = {torch.int32: "i32", torch.int64: "i64"}
# Operations that write global memory, or after which a pointer's type no longer tells its tensor.
_WRITES = re.compile(
    r"(?:tt|ttng)\.\w*(?:store|atomic|scatter|_reduce|to_global|ptr_to_int|inline_asm|extern).*"
    r"|tt\.bitcast.*!tt\.ptr.*"
)

_running: deque[Build] = deque()


class Build:
    """One specialisation for one architecture. Nothing is compiled until it is asked for."""

    def __init__(self, src: Any, target: Any, options: dict[str, Any], on: Architecture) -> None:
        self.src, self.options, self.on = src, options, on
        self.name: str = src.name
        self.entry = cache.Entry(src, target, options, get_cache_invalidating_env_vars())
        self._fork: Fork | None = None
        self._outcome: dict[str, Any] = json.loads(self.entry.note(_USAGE) or "{}")

    @property
    def location(self) -> str:
        code = self.src.fn.fn.__code__
        return f"{code.co_filename}:{code.co_firstlineno}"

    @property
    def constants(self) -> dict[str, Any]:
        """Its constexpr parameters, as JSON."""
        params = self.src.fn.params
        return {
            ".".join([params[path[0]].name, *map(str, path[1:])]): _plain(value)
            for path, value in self.src.constants.items()
            if params[path[0]].is_constexpr
        }

    @functools.cached_property
    def outline(self) -> Hashable:
        """A key shared by builds that differ only in alignment, or in which integers are 1."""
        types = (str(kind) for kind in self.src.signature.values())
        tensors = tuple(kind for kind in types if not re.fullmatch(r"[iu]\d+|constexpr", kind))
        return self.location, str(self.constants), tensors, str(self.options)

    @property
    def is_started(self) -> bool:
        return bool(self._outcome or self._fork)

    @untimed
    def start(self) -> None:
        """Starts the compile in a fork. It waits only for a free core."""
        if not self.is_started:
            while len(_running) >= min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE):
                _running[0]._finish()
            self._fork = Fork(self._compile, _COMPILE_SECONDS)
            _running.append(self)

    @property
    def usage(self) -> Usage | None:
        """None if it does not compile. Raises Unrunnable if that could not be found out."""
        if not self._outcome:
            self.start()
            self._finish()
        if "limit" in self._outcome:
            raise Unrunnable(f"compiling {self.name} for {self.on.name}: {self._outcome['limit']}")
        return None if "error" in self._outcome else Usage(**self._outcome["usage"])

    @property
    def overrun(self) -> Overrun | None:
        return usage.overrun(self.name, self.on) if (usage := self.usage) else None

    @property
    def compile_error(self) -> str | None:
        return None if self.usage else self._outcome["error"]

    def spares(self, value: Any) -> bool:
        """Whether an argument is a table of indices that the kernel can only read."""
        name = isinstance(value, torch.Tensor) and _INDEX_TYPES.get(value.dtype)
        return bool(name and self.usage and name in self._outcome["spared"])

    def exception(self) -> Exception | None:
        """What a launch would raise on the real card."""
        if over := self.overrun:
            resource = _RESOURCES.get(over.resource, over.resource)
            return OutOfResources(over.required, over.limit, resource)
        if (text := self.compile_error) is None:
            return None
        for kind in _FRONT_END:
            if kind.__name__ in self._outcome["types"]:
                return kind(None, None, text)
        return (PTXASError if "PTXASError" in self._outcome["types"] else RuntimeError)(text)

    @untimed
    def _finish(self) -> None:
        assert self._fork is not None
        fork, self._fork = self._fork, None
        _running.remove(self)
        try:
            self._outcome = fork.result()
        except ForkDied as death:
            blamed = "error" if death.signal in _CRASHES else "limit"
            self._outcome = {blamed: f"the compiler {death}", "types": []}
        # What the passes and ptxas object to is printed, and not put in the exception.
        if "error" in self._outcome and (said := _DIAGNOSTIC.search(fork.output)):
            if said[1][:40] not in self._outcome["error"]:
                self._outcome["error"] += f" ({said[1]})"

    def _compile(self) -> dict[str, Any]:
        try:
            kernel = self.entry.compile()
        except Exception as error:
            if isinstance(error, OSError | MemoryError) or _was_killed(error):
                return {"limit": cache.reason(error)}
            types = [kind.__name__ for kind in type(error).__mro__]
            return {"error": cache.reason(error), "types": types}
        try:
            outcome = {"usage": asdict(_measure(kernel)), "spared": _spared(kernel)}
            self.entry.put_note(_USAGE, json.dumps(outcome))
        except (OSError, subprocess.CalledProcessError, KeyError) as error:
            return {"limit": f"its binary cannot be read: {error!r}"}
        return outcome


def _plain(value: Any) -> Any:
    value = value.value if isinstance(value, triton.language.constexpr) else value
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(getattr(value, "__name__", value))


def _was_killed(error: Exception) -> bool:
    """Whether ptxas got SIGKILL, which as a rule means that memory ran out."""
    return isinstance(error, PTXASError) and f"error code -{signal.SIGKILL:d}\n" in str(error)


def _spared(kernel: Any) -> list[str]:
    if "ttgir" not in kernel.asm:
        return []
    writes = "\n".join(_WRITES.findall(kernel.asm["ttgir"]))
    return [name for name in _INDEX_TYPES.values() if not re.search(rf"{name}[>,]", writes)]


def _measure(kernel: Any) -> Usage:
    binary = next(path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    line = listing.partition(f"Function {kernel.name}:")[2].strip().partition("\n")[0]
    figures = {name: int(number) for name, number in re.findall(r"(\w+):(\d+)", line)}
    columns, ptx = getattr(kernel.metadata, "tmem_size", 0) or 0, kernel.asm.get("ptx", "")
    instructions = ("tcgen05.mma", "wgmma.mma_async", "mma.sync")
    mma = next((name for name in instructions if re.search(rf"\s{re.escape(name)}\.", ptx)), None)
    # With too much tensor memory the PTX is a stub, and only the stage before shows what was meant.
    if columns and "ttng.tc_gen5_mma" in kernel.asm.get("ttgir", ""):
        mma = instructions[0]
    return Usage(
        registers=figures["REG"],
        spill_bytes=figures["STACK"] + figures["LOCAL"],
        shared_bytes=kernel.metadata.shared,
        tmem_columns=columns,
        threads=kernel.metadata.num_warps * WARP_SIZE,
        uses_tcgen05=bool(columns or mma == instructions[0]),
        mma=mma,
    )
