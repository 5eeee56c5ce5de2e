"""Makes a process with no GPU look to launchers as if it had one, of a chosen architecture."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from fuzzkern.execution.trace import Unrunnable
from fuzzkern.spec.architectures import BLOCK_REGISTERS, MOST_THREADS, WARP_SIZE, Architecture

_GPU = torch.device("cuda", 0)
_MEMORY = 80 * 2**30
_Tensor: Any = torch.Tensor
_ANSWERS = {
    _Tensor.device.__get__: _GPU,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    _Tensor.get_device: 0,
    _Tensor.record_stream: None,
}


class _Disguise(TorchFunctionMode):
    """Every tensor says that it is on the GPU, and one that is asked for there is made here."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _ANSWERS and args[0].is_cpu:
            return _ANSWERS[func]
        if func in (_Tensor.cuda, _Tensor.pin_memory):
            return args[0]
        if torch.is_autocast_enabled("cuda") and _name(func) in _autocast_operators():
            raise Unrunnable(f"autocast would choose the dtype of {_name(func)} on a GPU only")
        if func is torch.device:
            return func(*args, **kwargs)
        if func in (_Tensor.to, torch._C._nn._parse_to):
            args = ["cpu" if _is_gpu(own) and type(own) is not bool else own for own in args]
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


def _name(func: Any) -> str:
    return getattr(func, "__name__", "").strip("_").partition(".")[0]


@functools.cache
def _autocast_operators() -> set[str]:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    return {name.partition("::")[2].partition(".")[0] for name in registered}


def _is_gpu(device: object) -> bool:
    named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return named or isinstance(device, int)


@contextlib.contextmanager
def disguised() -> Iterator[None]:
    """Round the target's own code. Ours needs to see where tensors really are."""
    is_on = any(type(mode) is _Disguise for mode in _get_current_function_mode_stack())
    with contextlib.nullcontext() if is_on else _Disguise():
        yield


class _Queue:
    """A stream or an event. All work is done by the time that a call returns."""

    cuda_stream, device = 0, _GPU

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        return None

    synchronize = wait = wait_event = wait_stream = record = _nothing
    __enter__ = __exit__ = _nothing

    def record_event(self, event: _Queue | None = None) -> _Queue:
        return event or _Queue()

    def query(self) -> bool:
        return True


def install(architecture: Architecture) -> None:
    """For good: `torch.cuda` describes the architecture's typical card."""
    major, minor = architecture.capability
    properties = SimpleNamespace(
        name=architecture.product,
        major=major,
        minor=minor,
        total_memory=_MEMORY,
        multi_processor_count=architecture.multiprocessors,
        warp_size=WARP_SIZE,
        regs_per_multiprocessor=BLOCK_REGISTERS,
        max_threads_per_block=MOST_THREADS,
        max_threads_per_multi_processor=2048 if architecture.shared_bytes > 2**17 else 1536,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=architecture.shared_bytes,
        shared_memory_per_multiprocessor=architecture.shared_bytes + 1024,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_capability": (major, minor),
        "get_device_name": architecture.product,
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY, _MEMORY),
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Queue()),
        **dict.fromkeys(("init", "set_device", "set_stream", "synchronize", "empty_cache")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _answering(answer))
    for name, base in (("Stream", torch.Stream), ("Event", torch.Event)):
        setattr(torch.cuda, name, type(name, (_Queue, base), {}))
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _answering(0))
    torch.version.cuda = torch.version.cuda or "12.8"

    # torch takes a mode off while it handles a call, and `autograd.grad` is one call.
    autograd: Any = torch.autograd
    autograd._engine_run_backward = disguised()(autograd._engine_run_backward)


def _answering(answer: object) -> Any:
    return lambda *args, **kwargs: answer
