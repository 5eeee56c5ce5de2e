"""`fk.quantised`: a tensor of codes, each of which stands for `(code - zero point) * scale`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.array import layout_fields
from fuzzkern.inputs.base import BuildContext, Declaration, Operand
from fuzzkern.inputs.code_formats import FORMATS, packing
from fuzzkern.inputs.coded import CodedInput
from fuzzkern.inputs.function import needs_of
from fuzzkern.model.dtypes import dtype_name, is_float8
from fuzzkern.model.names import unknown
from fuzzkern.model.shapes import Dims, evaluate, one_size, split_shape

if TYPE_CHECKING:
    import torch

SCALES, ZERO_POINTS, GLOBAL_SCALE = "scales", "zero_points", "global_scale"


@dataclass(frozen=True, kw_only=True)
class PartInput(CodedInput):
    """An input that belongs to the quantised tensor `of`. Its tag says which part it is."""

    of: str


@dataclass(frozen=True, kw_only=True)
class QuantisedInput(CodedInput):
    tag = "quantised"
    local = (*CodedInput.local, "parts")

    format: str
    blocks: tuple[str | None, ...]
    """For each axis, how many codes share a scale. None is the whole axis."""
    parts: tuple[tuple[str, PartInput], ...] = ()
    """Its scales, zero points and global scale, by name, if the reference needs them applied."""

    @property
    def grid(self) -> tuple[str, ...]:
        """The number of blocks along each axis."""
        return tuple(
            "1" if block is None else size if block == "1" else f"({size}+({block})-1)//({block})"
            for size, block in zip(self.unpacked, self.blocks, strict=True)
        )

    def sizes(self) -> Iterable[str]:
        return (*super().sizes(), *filter(None, self.blocks))

    def admits_dims(self, dims: Dims) -> bool:
        blocks = (evaluate(block, dims) for block in self.blocks if block)
        return super().admits_dims(dims) and min(blocks, default=1) >= 1

    def linked(self, name: str, declaration: Declaration) -> QuantisedInput:
        parts = parts_of(name, declaration)
        if SCALES not in parts:
            raise HarnessError(f"input {name!r} has no scales: add an input fk.scales({name!r})")
        takers = declaration.takers(parts[SCALES])
        if len(set(takers)) > 1:
            raise HarnessError(
                f"{parts[SCALES]!r} decides whether {name!r} is dequantised, so the reference,"
                " witness and fast_reference must all take it, or none of them"
            )
        applied = () if all(takers) else parts.values()
        linked: Any = [(n, declaration.inputs[n].linked(n, declaration)) for n in applied]
        needs = tuple(dict.fromkeys((*self.needs, *applied)))
        return replace(self, needs=needs, parts=tuple(linked))

    def interpreted(self, operand: Operand, context: BuildContext) -> Operand:
        import torch

        if not self.parts:
            return operand
        if context.inplace:
            raise HarnessError(
                f"input {context.name!r} is listed in `inplace`, so the reference must take its"
                " scales, and update the codes"
            )
        values = self._dequantised(operand.values, context)
        if (dead := operand.dead) is not None:
            if self.packing:
                dead = dead.repeat_interleave(len(self.packing.order), self.packing.axis)
            values = values.masked_fill(dead, 0)
        working = context.case.dtype
        shown_as = getattr(torch, working, None)
        if is_float8(working) or not getattr(shown_as, "is_floating_point", False):
            shown_as = torch.float32
        logical = Operand(values, values.stride(), dead=dead, shown_as=shown_as)
        return replace(operand, logical=logical)

    def _dequantised(self, stored: torch.Tensor, context: BuildContext) -> torch.Tensor:
        from fuzzkern.inputs.codes import per_element

        dims, values = context.case.dims, self.decoded(stored)
        blocks = [None if block is None else evaluate(block, dims) for block in self.blocks]
        grid = [evaluate(count, dims) for count in self.grid]
        given: dict[str, Any] = {ZERO_POINTS: FORMATS[self.format].zero, GLOBAL_SCALE: 1}
        for name, part in self.parts:
            numbers = part.decoded(context.built[name].values)
            if part.tag == GLOBAL_SCALE:
                given[part.tag] = numbers.reshape(())
            else:
                given[part.tag] = per_element(numbers.reshape(grid), blocks, values.shape)
        return ((values - given[ZERO_POINTS]) * given[SCALES] * given[GLOBAL_SCALE]).contiguous()


def parts_of(name: str, declaration: Declaration) -> dict[str, str]:
    """The names of the inputs that belong to a quantised tensor, by their tags."""
    parts: dict[str, str] = {}
    for other, spec in declaration.inputs.items():
        if isinstance(spec, PartInput) and spec.of == name:
            if (first := parts.setdefault(spec.tag, other)) != other:
                raise HarnessError(f"inputs {first!r} and {other!r} are both {name!r}'s {spec.tag}")
    return parts


def quantised(
    shape: str,
    format: object,
    block: int | str | Sequence[int | str | None] | None = None,
    *,
    pack: object = None,
    pack_axis: int = -1,
    order: str = "low first",
    contiguous: bool | str = False,
    align: int | None = None,
    column_major: bool = False,
    dead: Callable[..., Any] | None = None,
) -> QuantisedInput:
    """A quantised tensor, of this shape before packing. It needs an input `fk.scales` too.

    `block` says which elements share a scale: None for all, "row", a size along the last axis, or
    sizes along the last axes, where None is a whole axis. 4-bit codes are packed along `pack_axis`
    into words of the dtype `pack`, in this `order`. docs/quantised.md lists the formats.
    """
    name, axes = str(format).removeprefix("torch."), split_shape(shape)
    if name not in FORMATS:
        raise HarnessError(unknown("quantised format", name, FORMATS))
    codes = FORMATS[name]
    if codes.is_packed:
        words = packing(dtype_name(pack or "uint8"), pack_axis, order, len(axes))
    elif (pack, pack_axis, order) == (None, -1, "low first"):
        words = None
    else:
        raise HarnessError(f"pack, pack_axis and order are for 4-bit formats, not for {name}")
    stored, layout = words.shape(axes) if words else axes, layout_fields(axes, contiguous, align)
    if (dense := layout["dense"]) and axes[-len(dense) :] == dense:
        layout["dense"] = stored[-len(dense) :]
    return QuantisedInput(
        stored,
        words.dtype if words else codes.element,
        (codes.low, codes.high),
        dead=dead,
        has_dead=dead is not None,
        needs=() if dead is None else needs_of(dead, "dead"),
        element=codes.element,
        unpacked=axes,
        packing=words,
        mean=codes.zero,
        spread=codes.spread,
        column_major=column_major,
        format=name,
        blocks=_blocks(codes.block if block is None else block, len(axes)),
        **layout,
    )


def _blocks(block: Any, rank: int) -> tuple[str | None, ...]:
    if block is None:
        return (None,) * rank
    sizes = block if isinstance(block, tuple | list) else [None if block == "row" else block]
    if len(sizes) > rank:
        raise HarnessError(f"block={block!r} has more sizes than the tensor has dims")
    if not all(s is None or type(s) is str or (type(s) is int and s >= 1) for s in sizes):
        raise HarnessError(f"block needs sizes of 1 or more, dims or None, not {block!r}")
    given = (None if size is None else one_size(size) for size in sizes)
    return (*["1"] * (rank - len(sizes)), *given)
