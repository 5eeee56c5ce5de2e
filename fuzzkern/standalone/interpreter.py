"""Helpers of standalone scripts that adjust Triton. Each script gets a copy of those it uses."""

from __future__ import annotations

from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder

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
