"""Facts about the tensors of a call, for triage to find out what a failure depends on.

They are read from the built operands, so they hold for every type of input, derived ones too.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.base import Operand
from fuzzkern.model.layout_facts import View, layout_facts
from fuzzkern.model.predicate import EACH
from fuzzkern.runtime.call import Call, operands_in

_MOST_ELEMENTS = 2**22
"""The values of a larger tensor are not measured."""
_MOST_INTEGERS = 64
"""Of more distinct values than this, the smallest and the largest are kept."""


def measured_facts(call: Call, domain: Domain) -> dict[str, Any]:
    """Call this after the run, when the upstream gradients exist."""
    upstream = {f"upstream.{position}": made for position, made in call.gradients.items()}
    facts: dict[str, Any] = {}
    views = {}
    for name, argument in {**call.arguments, **upstream}.items():
        if type(argument) in (bool, int, float) and name not in domain.scalars:
            facts[name] = argument
        elif isinstance(argument, list):
            facts[f"len({name})"] = len(argument)
        for label, operand in operands_in(name, argument):
            values = operand.values
            view = View(tuple(values.shape), operand.strides, operand.offset, values.element_size())
            found = _value_facts(operand, name, name in domain.offsets)
            if label == name:
                views[name] = view
            else:
                found |= layout_facts({name: view}) | {f"{name}{EACH}.numel()": [values.numel()]}
            _merge(facts, found)
    return facts | layout_facts(views)


def _merge(facts: dict[str, Any], found: dict[str, Any]) -> None:
    """A list has a fact if any of its items has it."""
    for key, value in found.items():
        if key not in facts:
            facts[key] = value
        elif isinstance(value, list):
            facts[key] = sorted({*facts[key], *value})
        else:
            facts[key] = (min if key.startswith("min") else max)(facts[key], value)


def _value_facts(operand: Operand, name: str, is_offsets: bool) -> dict[str, Any]:
    if operand.values.numel() > _MOST_ELEMENTS or operand.values.is_complex():
        return {}
    # On the host, where every dtype converts and a hundred small reductions wait for nothing.
    live = (operand.logical or operand).values.cpu()
    if live.is_floating_point():
        facts = _float_facts(live.double(), name, torch.finfo(live.dtype).smallest_normal)
    elif live.dtype == torch.bool:
        facts = {f"{name} holds {value}": bool((live == value).any()) for value in (True, False)}
    else:
        facts = _integer_facts(live.long().flatten(), name, is_offsets)
    if operand.dead is not None:
        garbage = operand.values.cpu().double()[operand.dead.cpu()]
        facts[f"{name} has dead elements"] = garbage.numel() > 0
        facts[f"{name} holds garbage in a dead element"] = bool((garbage != 0).any())
        facts[f"{name} holds NaN or Inf in a dead element"] = not garbage.isfinite().all()
    return facts


def _integer_facts(values: torch.Tensor, name: str, is_offsets: bool) -> dict[str, Any]:
    if is_offsets:
        lengths = values.diff()
        return {
            f"{name} has an empty segment": bool((lengths == 0).any()),
            f"len({name})": len(values),
            f"diff({name}){EACH}": _distinct(lengths),
            f"{name}{EACH}": _distinct(values),
        }
    valid = values[values >= 0]
    return {
        f"{name}{EACH}": _distinct(values),
        f"{name} has repeats": len(valid.unique()) < len(valid),
        f"{name} is not sorted": bool((values.diff() < 0).any()),
        f"{name} has unequal values": len(values.unique()) > 1,
    }


def _distinct(values: torch.Tensor) -> list[int]:
    found, half = values.unique().tolist(), _MOST_INTEGERS // 2
    return found if len(found) <= _MOST_INTEGERS else found[:half] + found[-half:]


def _float_facts(values: torch.Tensor, name: str, smallest_normal: float) -> dict[str, Any]:
    """A row runs along the last axis. Magnitudes are those of the finite values."""
    if not values.numel():
        return {}
    rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    finite, masked = rows.nan_to_num(0, 0, 0), rows == -math.inf
    sizes = finite.abs()
    tests = {
        "holds NaN or Inf": ~rows.isfinite(),
        "holds NaN": rows.isnan(),
        "holds Inf or -Inf": rows.isinf(),
        "holds Inf": rows == math.inf,
        "holds -Inf": masked,
        "holds a zero": rows == 0,
        "holds a subnormal": (sizes > 0) & (sizes < smallest_normal),
        "holds a positive subnormal": (finite > 0) & (sizes < smallest_normal),
        "holds a negative value": rows < 0,
        "has a row of zeros": (rows == 0).all(1),
        "has a row of -Inf": masked.all(1),
        "has a row that starts with -Inf": masked[:, 0] & ~masked.all(1),
        "has a row whose maximum is tied": (rows == rows.amax(1, keepdim=True)).sum(1) > 1,
        "has a row of equal values": (rows == rows[:, :1]).all(1),
        "has unequal values": rows != rows[0, 0],
    }
    numbers = {
        "max(abs({}))": sizes.max(),
        "max({})": finite.max(),
        "max(-{})": -finite.min(),
        "min(abs({}))": sizes.min(),
        "min(abs({}).amax(-1))": sizes.amax(1).min(),
    }
    facts: dict[str, Any] = {f"{name} {words}": bool(mask.any()) for words, mask in tests.items()}
    return facts | {key.format(name): float(number) for key, number in numbers.items()}
