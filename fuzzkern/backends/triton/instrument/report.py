"""The device memory that probes write to, and reading it back into a trace."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from triton.runtime.jit import TensorWrapper

from fuzzkern.backends.triton import planting
from fuzzkern.backends.triton.instrument.kernel import InstrumentedKernel
from fuzzkern.backends.triton.instrument.layout import (
    FLAGS,
    NO_ADDRESS,
    PROMISE,
    WORDS_A_NODE,
    Stray,
)
from fuzzkern.backends.triton.interpreter.bounds import (
    Argument,
    Bounds,
    far_offsets,
    reach,
    tensor_argument,
)
from fuzzkern.backends.triton.source import site
from fuzzkern.model.formulas import TURNS, Row
from fuzzkern.model.trace import BadAccess, FalsePromise, Launch, Mode, Trace, is_device_trouble

# `layout` says what it holds. When it is full it is read early.
_SIZE = 2**20
_MAX_LAUNCHES = 4096

# Never reused, so that a stale record cannot be taken for a later launch's.
_launch_numbers = itertools.count(1)


class Report:
    """The memory that probes write to on one device. It serves one trace at a time."""

    def __init__(self, device: torch.device) -> None:
        with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
            self._memory = torch.zeros(_SIZE, dtype=torch.uint8, device=device)
            self._host = torch.zeros(_SIZE, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device, self._address = self._memory.device, self._memory.data_ptr()
        self._synchronize()
        self._streams: set[int] = set()
        self._trace: Trace | None = None
        self._offsets: dict[InstrumentedKernel, int] = {}
        self._used = FLAGS
        self._launches: dict[int, tuple[InstrumentedKernel, list[Argument | None]]] = {}

    def parameters(
        self, kernel: InstrumentedKernel, values: Sequence[Any], trace: Trace
    ) -> list[int]:
        """Returns the further arguments that the probes need for a launch with these ones."""
        full = self._used + kernel.size > _SIZE or len(self._launches) >= _MAX_LAUNCHES
        if full or trace is not self._trace:
            if earlier := self._trace:
                for launch in self.read():
                    earlier.record(launch)
            self._trace = trace
            trace.unread.append(self.read)
        if kernel not in self._offsets:
            self._offsets[kernel] = self._used
            self._used += kernel.size

        tensors = [
            self._tensor(name, functools.reduce(operator.getitem, path, values))
            for name, path in kernel.pointers
        ]
        self._streams.add(self._stream())
        number = next(_launch_numbers)
        self._launches[number] = kernel, tensors
        flags = self._address + self._offsets[kernel]
        parameters = [flags, flags + kernel.words_at, self._address, number]
        for tensor in tensors:
            start, end = reach(trace.regions, tensor) if tensor else (0, NO_ADDRESS)
            parameters += start, end - start
            if tensor:
                trace.features.update(far_offsets(kernel.id.name, tensor, (start, end)))
        return parameters

    def read(self) -> list[Launch]:
        """Waits for the device, and returns what the probes have seen since the last read."""
        trace, offsets, used, launches = self._trace, self._offsets, self._used, self._launches
        if trace is None:
            return []
        self._trace, self._offsets, self._used, self._launches = None, {}, FLAGS, {}
        try:
            data = self._take(used)
        except RuntimeError as error:
            if not is_device_trouble(error):
                raise
            return []  # The kernel has faulted the device, which its caller will find out.
        stray, false = (
            Stray(*np.frombuffer(data, np.int64, len(Stray._fields), at).tolist())
            for at in (0, PROMISE)
        )
        if false.launch in launches and trace.false_promise is None:
            trace.false_promise = _promise(false, launches[false.launch][0])
        bad = {}
        if stray.launch in launches and trace.bad_access is None:
            kernel, tensors = launches[stray.launch]
            bad[kernel] = _confirmed(stray, kernel, tensors, trace)
        seen = []
        for kernel, offset in offsets.items():
            features = frozenset(itertools.compress(kernel.features, data[offset:]))
            _read_operands(kernel, data, offset + kernel.words_at, trace)
            seen.append(Launch(kernel.id, Mode.INSTRUMENTED, features, bad.get(kernel), count=0))
        return seen

    def _take(self, count: int) -> bytes:
        if self._streams != {self._stream()}:
            self._synchronize()
        self._streams.clear()
        with torch._C._DisableTorchDispatch():
            used, copy = self._memory[:count], self._host[:count]
            copy.copy_(used, non_blocking=True)
            used.zero_()
            self._synchronize()
            return copy.numpy().tobytes()

    def _stream(self) -> int:
        on_gpu = self._device.type == "cuda"
        return torch._C._cuda_getCurrentRawStream(self._device.index) if on_gpu else 0

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _tensor(self, name: str, value: Any) -> Argument | None:
        """None where a pointer's extent is not known for sure, as for a bare address."""
        tensor = value.base if isinstance(value, TensorWrapper) else value
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.device != self._device:
            return None
        return tensor_argument(name, tensor)


def _read_operands(kernel: InstrumentedKernel, data: bytes, offset: int, trace: Trace) -> None:
    words = np.frombuffer(data, np.int64, (kernel.size - kernel.words_at) // 8, offset)
    found = (~words).view(np.float64).astype(object)
    found[words == 0] = None
    for turn in TURNS:
        column, start = found[turn::WORDS_A_NODE].tolist(), 0
        for formulas in kernel.formulas:
            values = column[start : (start := start + len(formulas.nodes))]
            if values.count(None) < len(values):
                trace.operands[Row(formulas, kernel.id.name, turn)] = values


def _promise(record: Stray, kernel: InstrumentedKernel) -> FalsePromise:
    builtin, may_fault, file, line = kernel.promises[record.access]
    program = record.x, record.y, record.z
    return FalsePromise(builtin, kernel.id.name, site(file, line), program, may_fault)


def _confirmed(
    stray: Stray, kernel: InstrumentedKernel, tensors: list[Argument | None], trace: Trace
) -> BadAccess | None:
    """A probe knows only the pointer's own tensor, but an offset may lead on to another one."""
    origin, bounds = tensors[stray.pointer], Bounds(trace.regions, [t for t in tensors if t])
    access, width, file, line = kernel.accesses[stray.access]
    if origin is None or bounds.valid(np.array([stray.address]), width).all():
        planting.refuse_without_probes(kernel.id.name, "an access leads into another tensor")
        return None
    tensor, offset = bounds.describe(stray.address, origin)
    source, program = site(file, line).source, (stray.x, stray.y, stray.z)
    return BadAccess(access, kernel.id.name, file, line, source, tensor, offset, program)
