"""Features from what Triton specialises a kernel on, one parameter at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import triton.language as tl
from triton.runtime.jit import KernelInterface

from fuzzkern.backends.triton.wrappers import kernel_function

# Triton specialises on addresses and integers that are multiples of this.
_ALIGNMENT = 16
# Constants up to this are modes or counts. Larger ones are often raw sizes, of which there are
# too many to tell apart.
_SMALL = 4
_LONGEST_TEXT = 40


def features(kernel: str, params: Iterable[Any], values: Mapping[str, Any]) -> frozenset[str]:
    """The same for all launches that share a compiled kernel."""
    return frozenset(
        f"{kernel}:{param.name}{fact}"
        for param in params
        for fact in _facts(param, values[param.name], param.is_constexpr)
    )


def traits(src: Any, options: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Returns the `paths` and the `hints` of a `MissingBuild`, given Triton's source for it."""
    params = src.fn.params
    paths, hints = [f"num_warps={options.get('num_warps')}"], list[str]()
    for (position, *_), value in src.constants.items():
        is_hint = not params[position].is_constexpr and type(value) is int
        facts = _facts(params[position], value, constant=True)
        (hints if is_hint else paths).extend(params[position].name + fact for fact in facts)
    for position, (name, kind) in enumerate(src.signature.items()):
        if kind != "constexpr":
            paths.append(f"{name}:{kind}")
            hints.append(f"{name}:{'16' if src.attrs.get((position,)) else 'any'}")
    return [f"{src.name}:{path}" for path in paths], [f"{src.name}:{hint}" for hint in hints]


def _facts(param: Any, value: Any, constant: bool) -> Iterator[str]:
    if isinstance(value, tl.constexpr):
        yield from _facts(param, value.value, True)
    elif isinstance(value, tuple):
        for item in value:
            yield from _facts(param, item, constant)
    elif constant or value is None or isinstance(value, KernelInterface):
        yield from _constant(value)
    elif not param.do_not_specialize:
        aligns = not param.do_not_specialize_on_alignment
        if type(value) is int and param.annotation_type[:2] not in ("u1", "fp", "bf"):
            yield ":1" if value == 1 else ":16" if aligns and value % _ALIGNMENT == 0 else ":any"
        elif aligns and hasattr(value, "data_ptr") and value.data_ptr() % _ALIGNMENT:
            yield ":unaligned"


def _constant(value: Any) -> Iterator[str]:
    if isinstance(value, int):
        size = abs(value)
        if size <= _SMALL or size.bit_count() == 1:
            yield f"={value}"
        else:
            yield f"{'<' if value > 0 else '>-'}{1 << size.bit_length()}"
    elif isinstance(value, float):
        yield "=0.0" if value == 0 else ">0" if value > 0 else "<0"
    elif value is None or isinstance(value, str | tl.dtype):
        yield f"={value}"[:_LONGEST_TEXT]
    elif function := kernel_function(value):
        yield f"={function.__name__}"
