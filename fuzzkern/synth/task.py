"""Runs a reference file at any size: its inputs, its model, and a dry run on meta tensors."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fuzzkern.model.blame import own_code
from fuzzkern.runtime.modes import Mode
from fuzzkern.synth import modules
from fuzzkern.synth.blame import fuzzkerns_code, users_code
from fuzzkern.synth.literals import Resizable
from fuzzkern.synth.modules import SEED, Relocated, seeded

MODULE = "fuzzkern_reference"
Values = tuple[tuple[int, int], ...]
"""Positions of literals, with their values. Those left out are as declared."""
_NEEDS_DATA = ("meta tensor", "Meta tensor", "'Meta' backend", "data-dependent", "fake impl")


@dataclass
class DryRun:
    inputs: list[Any] = field(default_factory=list)
    """The leaves of what `get_inputs` returns."""
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    largest: int = 0
    """Elements of the largest intermediate."""
    unfolded: int = 0
    """Elements of the largest matrix into which a convolution unfolds one sample."""
    error: Exception | None = None

    @property
    def shapes(self) -> dict[int | str, tuple[int, ...]]:
        named: Mapping[Any, Any] = dict(enumerate(self.inputs)) | self.state
        return {key: tuple(leaf.shape) for key, leaf in named.items() if torch.is_tensor(leaf)}

    @property
    def given(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def elements(self) -> int:
        """The elements that the oracle keeps copies of. An unfolded matrix exists only once."""
        return self.given + self.largest + self.unfolded // 16


class _MetaTensors(Mode):
    """Makes every new tensor a meta tensor, however it is asked for, and records the sizes."""

    def __init__(self, run: DryRun) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._opname == "_local_scalar_dense" and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        args = tree_map_only(torch.Tensor, lambda x: x if x.is_meta else x.to("meta"), args)
        result = func(*args, **kwargs)
        self._note_sizes(func._opname, args, result)
        return result

    @own_code()
    def _note_sizes(self, name: str, args: Any, result: Any) -> None:
        run = self._run
        made = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        run.largest = max([run.largest, *made])
        if name == "convolution":
            places = (args[0] if args[6] else result).shape[2:].numel()
            run.unfolded = max(run.unfolded, places * args[1].shape[1:].numel())
        if "scaled_dot_product" in name:  # The witnesses make the scores.
            run.largest = max(run.largest, args[0].shape[:-1].numel() * args[1].shape[-2])


@contextlib.contextmanager
def on_meta(run: DryRun | None = None) -> Iterator[None]:
    with torch.device("meta"), Relocated("meta"), _MetaTensors(run or DryRun()), seeded(SEED):
        yield


class Task:
    """A file that defines `Model`, `get_inputs` and perhaps `get_init_inputs`."""

    def __init__(self, path: Path) -> None:
        # The model comes from the file as written: a global that it reads is part of the task.
        with Relocated("cpu"), seeded(SEED):
            self.module = modules.import_file(path, MODULE)
        self.model_class = modules.required(self.module, "Model")
        modules.required(self.module, "get_inputs")
        self._file = Resizable(path, MODULE)
        self.literals = self._file.literals
        self.scope = functools.lru_cache(8)(self._scope)
        self.template = functools.lru_cache(8)(self._template)
        self.dry_run = functools.lru_cache(512)(self._dry_run)

    def _scope(self, values: Values, dry: bool) -> dict[str, Any]:
        if not values:
            return vars(self.module)
        with on_meta() if dry else Relocated("cpu"), seeded(SEED):
            return self._file.run(dict(values))

    def inputs(self, values: Values, device: str) -> list[Any]:
        scope = self.scope(values, device == "meta")
        with torch.device(device), Relocated(device), users_code():
            drawn = scope["get_inputs"]()
        return list(drawn) if isinstance(drawn, list | tuple) else [drawn]

    def _template(self, values: Values) -> list[Any]:
        """The inputs as meta tensors."""
        with on_meta():
            return self.inputs(values, "meta")

    def init_inputs(self, values: Values, dry: bool = False) -> list[Any]:
        scope = self.scope(values, dry)
        with seeded(SEED), users_code():
            return list(scope.get("get_init_inputs", list)() or ())

    def model(self, values: Values, seed: int = SEED) -> nn.Module:
        """Builds the model on the host."""
        with Relocated("cpu"):
            arguments = self.init_inputs(values)
            with seeded(seed), users_code():
                return self.model_class(*arguments)

    def _dry_run(self, values: Values) -> DryRun:
        run = DryRun()
        try:
            with fuzzkerns_code(), on_meta(run), torch.no_grad():
                given = self.inputs(values, "meta")
                arguments = self.init_inputs(values, dry=True)
                with users_code():
                    model = self.model_class(*arguments)
                run.inputs, run.state = tree_leaves(given), modules.tensors_of(model)
                modules.set_mode(model, training=False)
                modules.outputs_of(model, given, "meta")
        except Exception as error:
            needs_data = isinstance(error, NotImplementedError)
            if not (run.inputs and (needs_data or any(s in str(error) for s in _NEEDS_DATA))):
                run.error = error
        return run
