"""Calls a function once for each row of a batch: in Python, or as replays of a CUDA graph."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fuzzkern.runtime.memory import bits


class Differs(Exception):
    """A variant's results have another form than its structure's."""


class CaptureFailed(Exception):
    """CUDA gave up a capture half way, which leaves torch's allocator and generator unusable."""


class Row:
    """One variant's place in each bank."""

    def __init__(self, index: int | torch.Tensor) -> None:
        """A graph keeps the index on the device, so that each replay can have another."""
        self._index = index

    def read(self, bank: torch.Tensor) -> torch.Tensor:
        if isinstance(self._index, int):
            return bank[self._index]
        return bits(bank).index_select(0, self._index)[0].view(bank.dtype)

    def write(self, bank: torch.Tensor, values: Any) -> None:
        """Raises Differs unless `values` is a tensor like the bank's rows."""
        row = bank[self._index if isinstance(self._index, int) else 0]
        if not (isinstance(values, torch.Tensor) and values.is_same_size(row)):
            raise Differs
        if values.dtype is not row.dtype or values.get_device() != row.get_device():
            raise Differs
        if isinstance(self._index, int):
            row.copy_(values.detach() if values.requires_grad else values)
        else:
            bits(bank).index_copy_(0, self._index, bits(values.resolve_neg())[None])


Step = Callable[[Row], None]


class Lane:
    """Runs one step on the rows of each batch. Graphs of different lanes run at the same time."""

    def __init__(self, name: str, step: Step, device: str, graphs: int) -> None:
        """It tries to capture so many `graphs`, which share out the rows."""
        self._name, self._step, self._device, self._wanted = name, step, device, graphs
        self._graphs: list[_Graph] = []
        self.calls = 0
        """Of the step, replays included."""
        self.was_cut = False
        """Whether a capture stopped the step half way."""

    @property
    def is_captured(self) -> bool:
        return bool(self._graphs)

    def start(self, count: int, before_call: Callable[[], None] = lambda: None) -> set[int]:
        """Queues the first `count` rows, and returns those on which the step raised."""
        if self._wanted:
            # What the step sets up lazily stays out of the graph. Not on row 0, which has to show
            # whether the graph does all the work.
            if self._call(count - 1, before_call):
                self._capture()
            self._wanted = 0
        if not self._graphs:
            return {row for row in range(count) if not self._call(row, before_call)}
        for first, graph in enumerate(self._graphs):
            graph.replay(first, len(range(first, count, len(self._graphs))))
        self.calls += count
        return set()

    def join(self) -> None:
        """Makes the current stream wait for the rows."""
        for graph in self._graphs:
            torch.cuda.current_stream().wait_stream(graph.track.stream)

    def _call(self, row: int, before_call: Callable[[], None]) -> bool:
        before_call()
        self.calls += 1
        try:
            self._step(Row(row))
        except (Exception, SystemExit):  # The careful run of this variant will say what it was.
            return False
        return True

    def _capture(self) -> None:
        tracks = (_track(self._device, self._name, at) for at in range(self._wanted))
        try:
            self._graphs = [_Graph(track, self._step, self._wanted) for track in tracks]
        except CaptureFailed:
            raise
        except (Exception, SystemExit):  # Most often it reads a value on the host.
            self.was_cut = True


class _Track:
    """Streams and a pool of memory, which one graph after another uses."""

    def __init__(self, device: str) -> None:
        self.capturing, self.pool = _blocking_stream(device), torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)
        """For replays. Blocking streams would take turns."""
        self.index = torch.zeros(1, dtype=torch.int64, device=device)
        self.latest: torch.cuda.CUDAGraph | None = None
        """torch gives a pool up once no graph uses it."""


def _blocking_stream(device: str) -> torch.cuda.Stream:
    """While such a stream is captured, CUDA refuses launches on the default stream. With one of
    torch's own it would run them at once, on inputs that the graph has yet to write."""
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
    return torch.cuda.ExternalStream(handle.value, device)


@functools.cache
def _track(device: str, lane: str, position: int) -> _Track:
    return _Track(device)


class _Graph:
    def __init__(self, track: _Track, step: Step, stride: int) -> None:
        """Each replay runs the step on the row at `track.index`, and adds `stride` to that."""
        self.track, self._graph = track, torch.cuda.CUDAGraph()
        with torch.cuda.stream(track.capturing), _waits_raising():
            self._graph.capture_begin(track.pool, capture_error_mode="relaxed")
            try:
                track.index.add_(stride)  # First, since torch warns of an empty graph.
                step(Row(track.index))
            finally:
                try:
                    self._graph.capture_end()
                except RuntimeError as error:
                    raise CaptureFailed(str(error).partition("\n")[0]) from error
                track.latest = self._graph
        self._stride = stride

    def replay(self, first: int, times: int) -> None:
        self.track.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.track.stream):
            self.track.index.fill_(first - self._stride)
            for _ in range(times):
                self._graph.replay()


@contextlib.contextmanager
def _waits_raising() -> Iterator[None]:
    """Makes torch raise before it waits for the device, which would spoil a capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the mode does not see every wait.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
