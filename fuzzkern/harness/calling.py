"""Gives a kernel or a reference the inputs that its signature names."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.harness.steps import COUNTER, Steps, Store

Function = Callable[..., Any]


class Caller:
    """Takes every input by keyword, and calls `function` with those that it names."""

    def __init__(
        self, role: str, function: Function, inputs: Collection[str], steps: Steps | None
    ) -> None:
        """Raises HarnessError, which names `role`, if the function needs something else."""
        if not callable(function):
            raise HarnessError(f"{role} must be a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.function, self.steps = function, steps
        self.pytestmark = getattr(function, "pytestmark", ())
        self.positional: dict[str, Any] = {}
        """The positional-only parameters, each with its default."""
        self.names: list[str] = []
        """The inputs that the function gets."""
        takes_all, known = False, {*inputs, *([COUNTER] if steps else [])}
        for parameter in _parameters(function):
            name, kind = parameter.name, parameter.kind
            takes_all |= kind is parameter.VAR_KEYWORD
            if kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            if name in known:
                self.names.append(name)
            elif parameter.default is parameter.empty:
                raise HarnessError(
                    f"{role} cannot take the inputs {', '.join(inputs)}: it needs {name!r}"
                )
            if kind is parameter.POSITIONAL_ONLY:
                self.positional[name] = parameter.default
        if takes_all:
            self.names = list(dict.fromkeys([*inputs, *self.names]))
        elif not self.names:
            raise HarnessError(f"{role} cannot take the inputs {', '.join(inputs)}: it names none")

    def __call__(self, /, **inputs: Any) -> Any:
        return self.run(inputs)

    def run(self, inputs: Mapping[str, Any], store: Store | None = None) -> Any:
        """`store` sees the state between one step and the next."""
        return self.steps.run(self._once, inputs, store) if self.steps else self._once(inputs)

    def _once(self, inputs: Mapping[str, Any]) -> Any:
        keywords = {name: inputs[name] for name in self.names}
        positional = [keywords.pop(name, default) for name, default in self.positional.items()]
        return self.function(*positional, **keywords)

    def simplest(self, inputs: Collection[str]) -> Function:
        """The function itself, if it can be called with all these inputs by keyword."""
        direct = not (self.steps or self.positional) and set(self.names) == set(inputs)
        return self.function if direct else self


def declared(function: Function) -> Function:
    """The function as the harness wrote it."""
    return function.function if isinstance(function, Caller) else function


def _parameters(function: Function) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # A builtin, which does not publish its parameters.
        return [inspect.Parameter("inputs", inspect.Parameter.VAR_KEYWORD)]
