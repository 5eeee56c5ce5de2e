"""The device memory that twins write to, and reading it back into a trace."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from triton.runtime.jit import TensorWrapper

from fuzzkern.backends.triton.instrument.kernel import Twin
from fuzzkern.backends.triton.instrument.layout import FLAGS, NO_ADDRESS, PROMISE, Stray
from fuzzkern.backends.triton.interpreter.bounds import Argument, Bounds, reach, tensor_argument
from fuzzkern.backends.triton.source import site
from fuzzkern.model.trace import BadAccess, FalsePromise, Trace, is_device_trouble

# `layout` says what it holds. When it is full it is read early.
_SIZE = 2**18
_MAX_LAUNCHES = 4096

# Never reused, so that a stale record cannot be taken for a later launch's.
_launch_numbers = itertools.count(1)


class Report:
    """One for each device. It serves one trace at a time."""

    def __init__(self, device: torch.device) -> None:
        with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
            self._memory = torch.zeros(_SIZE, dtype=torch.uint8, device=device)
            self._host = torch.zeros(_SIZE, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device, self._address = self._memory.device, self._memory.data_ptr()
        self._synchronize()
        self._streams: set[int] = set()
        self._trace: Trace | None = None
        self._offsets: dict[Twin, int] = {}
        self._used = FLAGS
        self._launches: dict[int, tuple[Twin, list[Argument | None]]] = {}

    def parameters(self, twin: Twin, values: Sequence[Any], trace: Trace) -> list[int]:
        """What a launch of `twin` with these arguments takes in addition."""
        full = self._used + len(twin.features) > _SIZE or len(self._launches) >= _MAX_LAUNCHES
        if full or trace is not self._trace:
            self.read()
            self._trace = trace
            trace.unread.append(self.read)
        if twin not in self._offsets:
            self._offsets[twin] = self._used
            self._used += len(twin.features)

        tensors = [
            self._tensor(name, functools.reduce(operator.getitem, path, values))
            for name, path in twin.pointers
        ]
        self._streams.add(self._stream())
        number = next(_launch_numbers)
        self._launches[number] = twin, tensors
        parameters = [self._address + self._offsets[twin], self._address, number]
        for tensor in tensors:
            start, end = reach(trace.regions, tensor) if tensor else (0, NO_ADDRESS)
            parameters += start, end - start
        return parameters

    def read(self) -> None:
        trace, offsets, used, launches = self._trace, self._offsets, self._used, self._launches
        if trace is None:
            return
        self._trace, self._offsets, self._used, self._launches = None, {}, FLAGS, {}
        try:
            data = self._take(used)
        except RuntimeError as error:
            if not is_device_trouble(error):
                raise
            return  # The kernel has faulted the device, which its caller will find out.
        for twin, offset in offsets.items():
            trace.features.update(itertools.compress(twin.features, data[offset:]))
        stray, false = (
            Stray(*np.frombuffer(data, np.int64, len(Stray._fields), at).tolist())
            for at in (0, PROMISE)
        )
        if false.launch in launches and trace.false_promise is None:
            trace.false_promise = _promise(false, launches[false.launch][0])
        if stray.launch in launches and trace.bad_access is None:
            trace.bad_access = _confirmed(stray, *launches[stray.launch], trace)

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


def _promise(record: Stray, twin: Twin) -> FalsePromise:
    builtin, may_fault, file, line = twin.promises[record.access]
    program = record.x, record.y, record.z
    return FalsePromise(builtin, twin.name, site(file, line), program, may_fault)


def _confirmed(
    stray: Stray, twin: Twin, tensors: list[Argument | None], trace: Trace
) -> BadAccess | None:
    """The twin knows only the pointer's own tensor, but an offset may lead on to another one."""
    origin, bounds = tensors[stray.pointer], Bounds(trace.regions, [t for t in tensors if t])
    access, width, file, line = twin.accesses[stray.access]
    if origin is None or bounds.valid(np.array([stray.address]), width).all():
        return None
    tensor, offset = bounds.describe(stray.address, origin)
    source, program = site(file, line).source, (stray.x, stray.y, stray.z)
    return BadAccess(access, twin.name, file, line, source, tensor, offset, program)
