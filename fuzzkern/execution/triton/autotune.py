"""Autotuning without benchmarks: the trace picks the config."""

from __future__ import annotations

from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from fuzzkern.execution.triton.current import current_trace
from fuzzkern.execution.triton.errors import forwarder

# The failures that make Triton's autotuner pass over a config.
SKIPPED = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


def install() -> None:
    # Subclasses, such as flash-linear-attention's, end in `super().run`.
    Autotuner.run = run


@forwarder
def run(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Launch as a tuned kernel does from its second call on.

    `reset_to_zero` and the autotuner's own hooks only undo benchmarking, so they are not run.
    """
    trace = current_trace()
    named = self.nargs = dict(zip(self.arg_names, args, strict=False))
    try:
        configs = list(self.prune_configs(kwargs) if len(self.configs) > 1 else self.configs)
    finally:
        self.nargs = None
    trace.config_count = max(trace.config_count, len(configs))

    name, earlier_overrun = self.base_fn.__name__, trace.overrun
    first = trace.config % len(configs)
    for tried, config in enumerate(configs[first:] + configs[:first], start=1):
        self.best_config = config
        trace.configs[name] = str(config)
        settings = config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook({**named, **kwargs, **settings})
        try:
            kernel = self.fn.run(*args, **kwargs, **settings)
        except SKIPPED:
            if tried == len(configs):
                raise
            trace.overrun = earlier_overrun
        else:
            trace.features.add(f"{name}:config:{trace.configs[name]}")
            return kernel
