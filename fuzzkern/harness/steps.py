"""`steps=` and `carry=`: a call that is repeated, with state passed from each step to the next."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.masked import Masked, unmasked
from fuzzkern.model.names import unknown
from fuzzkern.model.places import StepResults, mapped

COUNTER = "step"
"""The parameter that gets the number of the step, from 0."""
Store = Callable[[str, Any], Any]
"""Takes the name and the value of an input between two steps, and returns what is passed on."""


class MissingCarry(HarnessError):
    """A function did not return the output that `carry` names."""


@dataclass(frozen=True)
class Steps:
    dim: str
    """The dim that counts the steps."""
    sliced: tuple[str, ...]
    """The inputs whose first axis is that dim. Each step gets its own slice."""
    carry: Mapping[str, tuple[int | str, ...]]
    """An input, to the keys that select its next value from what a step returns."""
    inplace: tuple[str, ...]

    def run(
        self, step: Callable[[dict[str, Any]], Any], inputs: Mapping[str, Any], store: Store | None
    ) -> StepResults:
        state, results, count = dict(inputs), StepResults(), inputs[self.dim]
        for at in range(count):
            slices = {name: inputs[name][at] for name in self.sliced if inputs[name] is not None}
            returned = step({COUNTER: at} | state | slices)
            if at == count - 1:
                results.append(returned)
                break
            results.append(mapped(_copy, returned) if self.inplace else returned)
            state |= {name: _selected(returned, name, keys) for name, keys in self.carry.items()}
            if store:
                state |= {n: store(n, value) for n, value in state.items() if n not in self.sliced}
        return results


def steps_of(
    dim: str | None, carry: Mapping[str, Any] | None, domain: Domain, inplace: Collection[str]
) -> Steps | None:
    """Checks the two arguments of `fk.target`."""
    if dim is None:
        if carry:
            raise HarnessError("carry passes outputs on to the next step, so it needs steps=")
        return None
    if not isinstance(dim, str):
        raise HarnessError(f"steps needs the name of a dim that counts them, not {dim!r}")
    if dim not in domain.dims:
        raise HarnessError(f"steps names an {unknown('dim', dim, domain.dims)}")
    if domain.dims[dim].low < 1:
        raise HarnessError(f"steps needs at least one step, but {dim} may be 0")
    if not isinstance(carry or {}, Mapping):
        raise HarnessError('carry must map an input to the position or key of an output: {"h": 1}')
    keys = {name: at if isinstance(at, tuple) else (at,) for name, at in (carry or {}).items()}
    for name, path in keys.items():
        if name not in domain.inputs:
            raise HarnessError(f"carry names an {unknown('input', name, domain.inputs)}")
        if not all(type(key) in (int, str) for key in path):
            raise HarnessError(f"carry needs the position or key of an output for {name!r}")
    updated = tuple(name for name in domain.inputs if name in inplace)
    sliced = tuple(
        name
        for name, spec in domain.inputs.items()
        if tuple(getattr(spec, "shape", ())[:1]) == (dim,) and name not in (*keys, *updated)
    )
    return Steps(dim, sliced, keys, updated)


def _selected(returned: Any, name: str, keys: tuple[int | str, ...]) -> Any:
    alone = keys == (0,) and not isinstance(returned, tuple | list | Mapping)
    node: Any = (returned,) if alone else returned
    try:
        for key in keys:
            indexed = isinstance(node, Mapping if isinstance(key, str) else tuple | list | Mapping)
            node = node[key] if indexed else getattr(node, str(key))
    except (LookupError, AttributeError):
        at = keys[0] if len(keys) == 1 else keys
        raise MissingCarry(f"carry takes {name!r} from output {at!r}, but there is none") from None
    return unmasked(node)


def _copy(leaf: Any) -> Any:
    """An output as it is now, since it may be state that the next step overwrites."""
    import torch

    if isinstance(leaf, Masked):
        return Masked(_copy(leaf.tensor), _copy(leaf.mask))
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf
