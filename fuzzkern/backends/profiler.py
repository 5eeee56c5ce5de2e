"""Features from the names and shapes of GPU launches, for kernels that take no probes."""

from __future__ import annotations

import contextlib
import json
import math
import re
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import psutil
import torch
from torch.profiler import ProfilerActivity, profile, supported_activities

from fuzzkern.model.trace import Trace

# Guard zones are made by filling and copying, so these say nothing about the target.
_OURS = re.compile("FillFunctor|direct_copy_kernel|gauge_kernel")
_FUNCTION = re.compile(r"(\w+)[<(]")
_MAX_KERNELS = 16

# The profiler's first sessions set up its buffers. Some releases go on to keep memory from each
# one, which cannot be had back, so profiling ends once that adds up.
_WARM_UP = 3
_MAX_KEPT = 32 * 2**20


class _Profiler:
    def __init__(self) -> None:
        self.usable = True
        self.error = ""
        self.session: profile | None = None
        self._sessions = 0
        self._kept = 0

    def start(self, trace: Trace) -> None:
        self.usable = ProfilerActivity.CUDA in supported_activities()
        if self.usable and not torch.autograd._profiler_enabled():
            self._sessions += 1
            session = profile(activities=[ProfilerActivity.CUDA])
            session.start()
            self.session = session

    def stop(self, trace: Trace) -> None:
        session, self.session = self.session, None
        if session is None:
            return
        session.stop()
        # Only the exported trace has the launch shapes in every release.
        with tempfile.TemporaryDirectory() as folder:
            session.export_chrome_trace(path := f"{folder}/trace.json")
            with open(path, errors="replace") as file:
                trace.features |= features(json.load(file, strict=False)["traceEvents"], trace)
        # The session refers to itself, and would hold its events until a full collection.
        vars(session).clear()

    def attempt(self, step: Callable[[Trace], None], trace: Trace) -> None:
        """Off the hang clock, since CUPTI takes seconds to start."""
        trace.compiling(True)
        process = psutil.Process()
        before = process.memory_info().rss
        try:
            with warnings.catch_warnings(action="ignore"):
                step(trace)
        except Exception as error:
            self.usable, self.error = False, repr(error)
        finally:
            if self._sessions > _WARM_UP:
                self._kept += process.memory_info().rss - before
            self.usable = self.usable and self._kept < _MAX_KEPT
            trace.compiling(False)


_profiler = _Profiler()


@contextlib.contextmanager
def launch_features(trace: Trace) -> Iterator[None]:
    """Add features for the GPU kernels launched inside. Without CUPTI this does nothing."""
    if not _profiler.usable or _profiler.session or not torch.cuda.is_initialized():
        yield
        return
    _profiler.attempt(_profiler.start, trace)
    try:
        yield
    finally:
        _profiler.attempt(_profiler.stop, trace)


def features(events: Iterable[Mapping[str, Any]], trace: Trace) -> set[str]:
    """From the events of a Chrome trace. Triton kernels have better features of their own."""
    found, names = set(), set()
    for event in events:
        full = event.get("name", "")
        if event.get("cat") != "kernel" or full in trace.feedback or _OURS.search(full):
            continue
        names.add(full)
        if len(names) > _MAX_KERNELS:
            break
        function = _FUNCTION.search(full)
        name = f"launch:{function[1] if function else full}"
        # Template arguments tell variants apart, and can run to thousands of characters.
        found.add(f"{name}:{zlib.crc32(full.encode()):08x}")
        for part in ("grid", "block"):
            if shape := event.get("args", {}).get(part):
                found.add(f"{name}:{part}<={_power_of_four(math.prod(shape))}")
    return found


def _power_of_four(count: int) -> int:
    return 4 ** (((count - 1).bit_length() + 1) // 2)
