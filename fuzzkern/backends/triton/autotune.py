"""Triton's autotuner without its timings: the trace picks the config.

Each trace starts with an empty cache by key. `Tuning` says whether a key's first launch makes a
trial run, and which configs earlier calls have left in that cache.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from fuzzkern.backends.triton.errors import forwarder, genuine, hook_code
from fuzzkern.model.trace import Trace
from fuzzkern.model.tuning import Choice, TunedArgument
from fuzzkern.runtime.backend import current_trace
from fuzzkern.runtime.frames import uncompiled
from fuzzkern.runtime.memory import assign, bits

# The failures that make Triton's autotuner pass over a config.
SKIPPED = (OutOfResources, CompileTimeAssertionFailure, PTXASError)

# Later releases make no trial run if pruning leaves one config.
_FEWEST_TO_TRY = 2 if "len(pruned_configs) == 1" in inspect.getsource(Autotuner) else 1


def install() -> None:
    # Subclasses, such as flash-linear-attention's, end in `super().run`.
    Autotuner.run = run


@uncompiled
def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    trace = current_trace()
    launch = _Launch(tuner, args, kwargs, trace)
    if len(tuner.configs) == 1:
        return launch.with_config(tuner.configs[0])
    key = launch.key()
    if kept := trace.choices.get((tuner, key)) or trace.tuning.kept.get((tuner, key)):
        return launch.with_config(kept.config)

    configs = launch.pruned()
    # A subclass may have loaded the config that it ships for this key.
    if (shipped := tuner.cache.get(key)) is not None and shipped not in configs:
        configs.append(shipped)
    if not configs:
        raise genuine(ValueError(f"pruning leaves {launch.name} with no config"))
    trace.config_count = max(trace.config_count, len(configs))
    first = trace.config % len(configs)
    has_trials = len(configs) >= _FEWEST_TO_TRY
    if has_trials and trace.tuning.trials:
        launch.trial_run(configs, first)

    earlier_overrun, ordered = trace.overrun, configs[first:] + configs[:first]
    for position, config in enumerate(ordered):
        try:
            kernel = launch.with_config(config)
        except SKIPPED:
            if position == len(ordered) - 1:
                raise
            trace.overrun = earlier_overrun
        else:
            choice = Choice(launch.name, config, ordered[position:], has_trials, launch.unkeyed())
            trace.choices[tuner, key] = choice
            return kernel


class _Launch:
    """One call of an autotuned kernel. Hooks get the arguments, and the order, that Triton's do."""

    def __init__(
        self, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any], trace: Trace
    ) -> None:
        self._tuner, self._args, self._kwargs, self._trace = tuner, args, kwargs, trace
        self._positional = dict(zip(tuner.arg_names, args, strict=False))
        self._named = self._positional | kwargs
        self.name: str = tuner.base_fn.__name__

    def key(self) -> tuple[Any, ...]:
        """The arguments named in `key`, and the dtype of each tensor."""
        names = self._tuner.arg_names
        given = self._positional | {n: v for n, v in self._kwargs.items() if n in names}
        values = [given[name] for name in self._tuner.keys if name in given]
        key = (*values, *(str(v.dtype) for v in given.values() if hasattr(v, "dtype")))
        try:
            hash(key)
        except TypeError as error:
            genuine(error)
            raise
        return key

    def unkeyed(self) -> dict[str, object]:
        """The numbers and flags that are no part of the key, and the shapes of tensors."""
        return {
            name: list(value.shape) if isinstance(value, torch.Tensor) else value
            for name, value in self._named.items()
            if isinstance(value, int | float | str | torch.Tensor | None)
            if name not in self._tuner.keys
        }

    @forwarder
    def pruned(self) -> list[Any]:
        self._tuner.nargs = self._positional
        try:
            return list(self._tuner.prune_configs(self._kwargs))
        finally:
            self._tuner.nargs = None

    @forwarder
    def with_config(self, config: Any) -> Any:
        self._tuner.best_config = config
        text = self._trace.configs[self.name] = str(config)
        settings = config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook(self._named | settings)
        kernel = self._tuner.fn.run(*self._args, **self._kwargs, **settings)
        self._trace.features.add(f"{self.name}:config:{text}")
        return kernel

    @forwarder
    def trial_run(self, configs: list[Any], chosen: int) -> None:
        """One trial stands for the hundreds that Triton times.

        It has another config than the real launch, which shows what one config leaves for the next
        to trip over. That is the first, as a rule, since it is the likeliest to be compiled.
        """
        earlier_overrun = self._trace.overrun
        with self._watching_tensors():
            for config in (*configs[:chosen], *configs[chosen + 1 :], configs[chosen]):
                with contextlib.suppress(*SKIPPED):
                    self._try(config)
                    break
            self._tuner.pre_hook(self._named | configs[chosen].all_kwargs(), reset_only=True)
        self._trace.overrun = earlier_overrun

    @forwarder
    def _try(self, config: Any) -> None:
        tuner, settings = self._tuner, config.all_kwargs()
        self._trace.configs[self.name] = str(config)
        named = self._named | settings
        if config.pre_hook:
            config.pre_hook(named)
        tuner.pre_hook(named)
        try:
            tuner.fn.run(*self._args, **self._kwargs, **settings)
        except Exception as error:
            tuner.post_hook(named, exception=error)
            raise
        tuner.post_hook(named, exception=None)

    @contextlib.contextmanager
    def _watching_tensors(self) -> Iterator[None]:
        """If the trace asks, notes the tensors that the block changes, and puts some back."""
        undone = self._trace.tuning.undone
        if undone is None:
            yield
            return
        with hook_code(), torch._C._DisableTorchDispatch():
            tensors = {name: bits(tensor.data) for name, tensor in self._tensors()}
            copies = {name: tensor.clone() for name, tensor in tensors.items()}
        yield
        with hook_code(), torch._C._DisableTorchDispatch():
            for name, before in copies.items():
                if not torch.equal(tensors[name], before):
                    argument = TunedArgument(self.name, name)
                    self._trace.left_by_trials.setdefault(argument, not before.any())
                    if argument in undone:
                        assign(tensors[name], before)

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Those behind descriptors and `triton.reinterpret` too."""
        for name, value in self._named.items():
            if isinstance(tensor := getattr(value, "base", value), torch.Tensor):
                yield name, tensor
