"""Helpers of standalone scripts that adjust Triton. Each script gets a copy of those it uses."""

from __future__ import annotations

import sys
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from fuzzkern.standalone.parts import BUFFERS, bytes_of


def pin_autotuner(chosen: dict[str, str]) -> None:
    """Makes each autotuned kernel use the config named for it, or else its first."""
    run, declared = Autotuner.run, {}  # type: ignore[var-annotated]

    def pinned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.configs = declared.setdefault(tuner, tuner.configs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        wanted = [config for config in configs if str(config) == chosen.get(tuner.base_fn.__name__)]
        tuner.configs = (wanted or list(configs))[:1]
        return run(tuner, *args, **kwargs)

    Autotuner.run = pinned


def complete_interpreter() -> None:
    """Gives Triton's interpreter float arguments, libdevice and bfloat16, as a GPU has them."""
    convert, cast = interpreter._implicit_cvt, InterpreterBuilder.cast_impl
    binary = InterpreterBuilder.binary_op

    def read(handle: Any) -> Any:
        x = torch.tensor(handle.data.view("int16") if handle.dtype.is_bf16() else handle.data)
        return x.view(torch.bfloat16).float() if handle.dtype.is_bf16() else x

    def made(x: Any, dtype: Any) -> Any:
        if dtype.is_bf16():
            return TensorHandle(x.bfloat16().view(torch.int16).numpy().view("uint16"), dtype)
        return TensorHandle(x.numpy().astype(interpreter._get_np_dtype(dtype)), dtype)

    def argument(value: Any) -> Any:
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(made(torch.tensor([value]), tl.float32), tl.float32)

    def cast_impl(builder: Any, x: Any, to: Any) -> Any:
        is_bfloat16 = x.dtype.is_bf16() or to.scalar.is_bf16()
        return made(read(x), to.scalar) if is_bfloat16 else cast(builder, x, to)

    def binary_op(builder: Any, x: Any, y: Any, op: Any) -> Any:
        if not x.dtype.is_bf16():
            return binary(builder, x, y, op)
        result = torch.tensor(op(read(x).numpy(), read(y).numpy()))
        return made(result, tl.int1 if result.dtype is torch.bool else x.dtype)

    def from_torch(function: Any) -> Any:
        def call(x: Any, *others: Any) -> Any:
            rest = (read(y.handle) if isinstance(y, tl.tensor) else y for y in others)
            return tl.tensor(made(function(read(x.handle), *rest), x.dtype), x.type)

        return call

    interpreter._implicit_cvt = argument
    InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op = cast_impl, binary_op
    for names in [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]:
        for name, value in list(names.items()):
            if type(value) is type(read) and str(value.__module__).endswith(".libdevice"):
                if function := getattr(torch, value.__name__, None):
                    names[name] = from_torch(function)


def check_interpreted_loads() -> None:
    """Makes Triton's interpreter refuse a load from the padding round a tensor."""
    load = InterpreterBuilder.create_masked_load

    def checked(builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        addresses = torch.tensor(pointers.data[mask.data].astype("int64"))
        for memory, x in BUFFERS:
            is_padding = torch.ones_like(memory, dtype=torch.bool)
            bytes_of(x, is_padding).fill_(False)
            at = addresses - memory.data_ptr()
            strays = is_padding[at[(at >= 0) & (at < len(memory))]]
            assert not strays.any(), f"BUG: the kernel loads from outside a tensor of {x.shape}"
        return load(builder, pointers, mask, *rest)

    InterpreterBuilder.create_masked_load = checked


def reverse_interpreted_programs() -> None:
    """Makes Triton's interpreter run programs last to first. A GPU runs them in any order."""

    def reverse(builder: Any, *index: int) -> None:
        builder.grid_idx = tuple(n - 1 - at for n, at in zip(builder.grid_dim, index, strict=True))

    InterpreterBuilder.set_grid_idx = reverse


def limit_interpreted_grids() -> None:
    """Makes Triton's interpreter refuse a grid that CUDA refuses."""

    def limited(builder: Any, *grid: int) -> None:
        assert max(grid[1:]) <= 65535, f"BUG: CUDA cannot launch the grid {grid}"
        builder.grid_dim = grid

    InterpreterBuilder.set_grid_dim = limited
