"""Runs a reference file at any size: its inputs, its model, and a dry run on meta tensors."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fuzzkern.errors import HarnessError
from fuzzkern.synth import integer_lists, modules
from fuzzkern.synth.blame import fuzzkerns_code, users_code
from fuzzkern.synth.dry_run import DryRun, Looping, MetaTensors, on_meta
from fuzzkern.synth.literals import Literal, Resizable
from fuzzkern.synth.modules import SEED, Relocated, seeded
from fuzzkern.synth.read_globals import ReadGlobals

MODULE = "fuzzkern_reference"
Values = tuple[tuple[int, int], ...]
"""Positions of literals, with their values. Those left out are as declared."""
NEEDS_DATA = re.compile(r"(?i)\bmeta\b|data-dependent|fake impl|unallocated storage")
_PLAIN = (bool, int, float, str)
_REAL_FLOATS = (None, 2**12, 2**23)
"""For `MetaTensors`, the cheapest first."""
_MANY_TENSORS = 32
"""A model with so many takes longer to build than to check for changes."""


class Task:
    """A file that defines `Model`, `get_inputs` and perhaps `get_init_inputs`.

    A subclass reads another format. It overrides `_load` and `_scope`.
    """

    model_class: Callable[..., nn.Module]
    literals: list[Literal]
    """The numbers that may be sizes."""
    workloads: Sequence[Values] = ()
    """Further sizes that the task declares."""
    stated_numbers: Mapping[int, Sequence[int | float]] = {}
    """By an input's position, the values that the task gives that number, at whatever size."""
    stated_shapes: dict[int | str, list[str]] | None = None
    """If set, the literals are the dims, and these are the inputs' shapes by position."""
    states_types = False
    """Whether it promises its dtypes and contiguous inputs, so that no others are tried."""
    is_backward = False
    """Whether it asks for gradients, so that every case has them."""

    def __init__(self, path: Path) -> None:
        self.path, self.stops_at_loops = path, True
        self.held_lists: list[int] = []
        with Relocated("cpu"), seeded(SEED):
            self._load()
        self.scope = functools.lru_cache(8)(self._scope)
        self.template = functools.lru_cache(8)(self._template)
        self.dry_run = functools.lru_cache(512)(self._dry_run)
        self._dry_models: dict[Hashable, tuple[nn.Module, int]] = {}
        """By construction, with the elements of the largest tensor that it made."""

    def _load(self) -> None:
        # The model comes from the file as written: a global that it reads is part of the task.
        self.module = modules.import_file(self.path, MODULE)
        if "ModelNew" in vars(self.module) and "get_inputs" not in vars(self.module):
            raise HarnessError(f"{self.path} is a candidate; the reference comes first")
        self.model_class = modules.required(self.module, "Model")
        self._read_globals = ReadGlobals(vars(self.module), "Model")
        modules.required(self.module, "get_inputs")
        self._file = Resizable(self.path, MODULE)
        self.literals = self._file.literals

    def _scope(self, values: Values, dry: bool) -> dict[str, Any]:
        """Holds `get_inputs` and perhaps `get_init_inputs`, for these sizes."""
        if not values:
            return vars(self.module)
        with contextlib.nullcontext() if dry else Relocated("cpu"), seeded(SEED):
            scope = self._file.run(dict(values))
        with users_code():
            self._read_globals.require_same(scope)
        return scope

    def hold_lists(self, positions: list[int]) -> None:
        """Makes `inputs` give the lists of integers at these positions as tensors."""
        if positions != self.held_lists:
            self.held_lists = positions
            self.template.cache_clear()
            self.dry_run.cache_clear()
            vars(self).pop("real_floats", None)

    @property
    def input_names(self) -> list[str]:
        return _parameters(self.model_class.forward)  # type: ignore[attr-defined]

    def labels(self) -> list[str]:
        """A name for each leaf of the inputs, from the signature of `forward`."""
        names, found = self.input_names, []
        for at, given in enumerate(self.template(())):
            name, count = names[at] if at < len(names) else f"input_{at}", len(tree_leaves(given))
            found += [name] if count == 1 else [f"{name}_{part}" for part in range(count)]
        return found

    def init_arguments(self, values: Values) -> dict[str, Any]:
        """What the constructor gets, by name."""
        with self.dry():
            given = self.init_inputs(values, dry=True)
        return dict(zip(_parameters(self.model_class.__init__), given, strict=False))

    def inputs(self, values: Values, device: str) -> list[Any]:
        """On the device "meta" it has to be called within `dry`."""
        with contextlib.ExitStack() as stack:
            scope = self.scope(values, device == "meta")
            if device != "meta":
                stack.enter_context(torch.device(device))
                stack.enter_context(Relocated(device))
            with users_code():
                drawn = scope["get_inputs"]()
            drawn = drawn if isinstance(drawn, list | tuple) else [drawn]
            return integer_lists.held(drawn, self.held_lists)

    def _template(self, values: Values) -> list[Any]:
        """The inputs, of which only the shapes and the values other than tensors are of use."""
        with self.dry():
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

    def construction(self, values: Values, dry: bool = False) -> Hashable:
        """A key that is equal for sizes at which the model is built the same."""
        arguments = self.init_inputs(values, dry)
        is_plain = all(x is None or type(x) in _PLAIN for x in tree_leaves(arguments))
        return repr(arguments) if is_plain else values

    def dry(self, run: DryRun | None = None) -> contextlib.AbstractContextManager[MetaTensors]:
        return on_meta(run, self.real_floats)

    @functools.cached_property
    def real_floats(self) -> int | None:
        """The least that a dry run needs of real values, to get as far as `forward`. None for a
        task whose inputs are all floats and that reads no value."""
        for limit in _REAL_FLOATS:
            run = DryRun()
            try:
                with fuzzkerns_code(), on_meta(run, limit):
                    self._set_up((), run)
            except Exception as error:
                if not _needs_data(error):
                    break
            else:
                tensors = filter(torch.is_tensor, run.inputs)
                has_integers = limit is None and not all(x.is_floating_point() for x in tensors)
                if not (run.guessed or has_integers):
                    break
        return limit

    def _set_up(self, values: Values, run: DryRun) -> tuple[nn.Module, list[Any]]:
        given, arguments = self.inputs(values, "meta"), self.init_inputs(values, dry=True)
        with users_code():
            model = self.model_class(*arguments)
        run.inputs, run.state = tree_leaves(given), modules.tensors_of(model)
        return model, given

    @contextlib.contextmanager
    def _dry_model(self, values: Values, run: DryRun) -> Iterator[tuple[nn.Module, list[Any]]]:
        """As `_set_up`. A deep model serves again at other input sizes, if it has not changed."""
        if self.real_floats is not None:
            yield self._set_up(values, run)
            return
        given, key = self.inputs(values, "meta"), self.construction(values, dry=True)
        if key in self._dry_models:
            model, largest = self._dry_models.pop(key)
        else:
            of_inputs, run.largest = run.largest, 0
            arguments = self.init_inputs(values, dry=True)
            with users_code():
                model = self.model_class(*arguments)
            largest, run.largest = run.largest, of_inputs
        run.largest = max(run.largest, largest)
        run.inputs, run.state = tree_leaves(given), modules.tensors_of(model)
        if len(run.state) < _MANY_TENSORS or run.guessed:
            yield model, given
            return
        modules.set_mode(model, training=False)
        before = _outline(model)
        try:
            yield model, given
        finally:
            if _outline(model) == before:
                self._dry_models[key] = model, largest

    def _dry_run(self, values: Values) -> DryRun:
        run = DryRun()
        try:
            with fuzzkerns_code(), torch.no_grad(), contextlib.ExitStack() as stack:
                mode = stack.enter_context(self.dry(run))
                model, given = stack.enter_context(self._dry_model(values, run))
                if mode.real_floats:  # Operators that mix real and meta floats may refuse them.
                    mode.real_floats = 0
                    given = tree_map_only(torch.Tensor, _without_float_values, given)
                    for holder, key in modules.slots(model).values():
                        holder[key] = _without_float_values(holder[key])
                modules.set_mode(model, training=False)
                if self.stops_at_loops:
                    mode.stop_at_a_loop(modules.tensors_of(model).values())
                modules.outputs_of(model, given, "meta")
        except Looping:
            run.was_ended = True
        except Exception as error:
            if not (run.inputs and (run.guessed or _needs_data(error))):
                run.error = error
        return run


def _outline(model: nn.Module) -> list[Any]:
    """What changes if a call assigns an attribute, grows a cache or shapes a lazy parameter."""
    found: list[Any] = []
    with torch._C.DisableTorchFunction():
        for part in model.modules():
            for value in (
                *vars(part).values(),
                *part._parameters.values(),
                *part._buffers.values(),
            ):
                if isinstance(value, torch.Tensor):
                    found.append((id(value), type(value), value.size()))
                else:
                    found.append(len(value) if isinstance(value, list | dict | set) else id(value))
    return found


def _without_float_values(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor) if tensor.is_floating_point() else tensor


def _needs_data(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(NEEDS_DATA.search(str(error)))


def _parameters(method: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
