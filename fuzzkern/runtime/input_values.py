"""The lengths, tables and derived values of a case, each in one line for `fuzzkern show`."""

from __future__ import annotations

from typing import Any

from fuzzkern.harness.target import Target
from fuzzkern.inputs.base import Operand
from fuzzkern.model.case import Case
from fuzzkern.runtime.tiled.call import kernels_call
from fuzzkern.runtime.tiled.operand import TiledOperand

_MOST_ELEMENTS = 32
_LONGEST_LINE = 200


def input_values(target: Target, case: Case, device: str) -> dict[str, str]:
    """By name, the inputs that give the call its structure: all but data and plain scalars."""
    domain = target.domain
    data = {name for name, spec in domain.arrays.items() if spec.numeric}
    data |= {name for name, spec in domain.inputs.items() if spec.floating}
    hidden = {*data, *domain.scalars, *domain.dims}
    if domain.inputs.keys() <= hidden:
        return {}
    arguments = kernels_call(target, case, device).arguments
    lines = {name: _text(value) for name, value in arguments.items() if name not in hidden}
    return {
        name: line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 3]}..."
        for name, line in lines.items()
    }


def _text(argument: Any) -> str:
    if type(argument) in (list, tuple):
        return f"[{', '.join(map(_text, argument[:_LONGEST_LINE]))}]"
    if not isinstance(argument, Operand):
        return repr(argument)
    if isinstance(argument, TiledOperand):
        tile = _text(Operand.like(argument.tile))
        return f"shape {list(argument.values.shape)}, from copies of {tile}"
    values = argument.values
    if values.numel() <= _MOST_ELEMENTS:
        return _numbers(values.tolist())
    first = _numbers(values.flatten()[:_MOST_ELEMENTS].tolist())
    return f"shape {list(values.shape)}: {first[1:-1]}, ..."


def _numbers(nested: Any) -> str:
    if isinstance(nested, list):
        return f"[{', '.join(map(_numbers, nested))}]"
    return f"{nested:.6g}" if isinstance(nested, float) else str(nested)
