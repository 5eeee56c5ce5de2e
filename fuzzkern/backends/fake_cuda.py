"""Makes a process with no GPU look to launchers as if it had one, of a chosen architecture."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from fuzzkern.model.architectures import BLOCK_REGISTERS, MOST_THREADS, WARP_SIZE, Architecture
from fuzzkern.model.trace import Unrunnable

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


class _FakeCuda(TorchFunctionMode):
    """Every tensor says that it is on the GPU, and one that is asked for there is made here."""

    def __init__(self, is_told: Callable[[FrameType], bool] | None) -> None:
        super().__init__()
        self._is_told = is_told

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _ANSWERS and args[0].is_cpu:
            if self._is_told is None or self._is_told(_caller()):
                return _ANSWERS[func]
        if func in (_Tensor.cuda, _Tensor.pin_memory):
            return args[0]
        if torch.is_autocast_enabled("cuda") and _name(func) in _autocast_operators():
            raise Unrunnable(f"autocast would choose the dtype of {_name(func)} on a GPU only")
        if func is torch.device:
            return func(*args, **kwargs)
        if func in (_Tensor.to, torch._C._nn._parse_to):
            args = ["cpu" if _is_gpu(arg) and type(arg) is not bool else arg for arg in args]
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


def _caller() -> FrameType:
    """The code whose call the function modes are handling."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame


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
def faking_cuda(is_told: Callable[[FrameType], bool] | None = None) -> Iterator[None]:
    """Makes tensors in the block say that they are on a GPU. For the target's code, not ours.

    With `is_told`, only the callers that it accepts hear that a tensor is on the GPU.
    """
    is_on = any(type(mode) is _FakeCuda for mode in _get_current_function_mode_stack())
    with contextlib.nullcontext() if is_on else _FakeCuda(is_told):
        yield


class Description(SimpleNamespace):
    """A part of a GPU that is not there. It may lack attributes that the real one has."""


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


def is_fake(thing: object) -> bool:
    """Whether it stands for a part of the GPU, and so may lack what the real one has."""
    return isinstance(thing, Description | _Queue)


def cuda_functions(architecture: Architecture) -> dict[str, Any]:
    """Replacements for names in `torch.cuda`, which describe the architecture's typical card."""
    major, minor = architecture.capability
    properties = Description(
        name=architecture.product,
        major=major,
        minor=minor,
        total_memory=_MEMORY,
        multi_processor_count=architecture.multiprocessors,
        warp_size=WARP_SIZE,
        L2_cache_size=50 * 2**20,
        gcnArchName=architecture.product,  # A CUDA build of torch repeats the name there.
        is_integrated=0,
        is_multi_gpu_board=0,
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
    functions = {name: _answering(answer) for name, answer in answers.items()}
    classes = {"Stream": torch.Stream, "Event": torch.Event}
    return functions | {name: _queue_class(name, base) for name, base in classes.items()}


def _queue_class(name: str, base: Any) -> type:
    def on_the_cpu(kind: type, *args: Any, **kwargs: Any) -> Any:
        """A CUDA build of torch would make it on the GPU, even if no device is named."""
        return base.__new__(kind, device="cpu")

    return type(name, (_Queue, base), {"__new__": on_the_cpu})


def install(architecture: Architecture) -> None:
    """Makes `torch.cuda` describe the architecture's typical card, to all code and for good."""
    vars(torch.cuda).update(cuda_functions(architecture))
    vars(torch.cuda.nvtx).update(NVTX_FUNCTIONS)
    torch.version.cuda = torch.version.cuda or "12.8"

    # torch takes a mode off while it handles a call, and `autograd.grad` is one call.
    autograd: Any = torch.autograd
    autograd._engine_run_backward = faking_cuda()(autograd._engine_run_backward)


def _answering(answer: object) -> Any:
    return lambda *args, **kwargs: answer


NVTX_FUNCTIONS = dict.fromkeys(("range_push", "range_pop", "mark"), _answering(0))
