"""What tensors and indices share: a shape, and a `Recipe` of a layout and values."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.base import DrawContext, InputType
from fuzzkern.inputs.recipe_words import layout_words, values_words
from fuzzkern.model import layouts
from fuzzkern.model.case import Case, Layout, Mark, Recipe, Values
from fuzzkern.model.dtypes import FLOATS, storable
from fuzzkern.model.layouts import FAR, strides
from fuzzkern.model.shapes import Dims, evaluate, split_shape

LAYOUT_ASPECTS = frozenset(("strides", "offset", "far"))
_NOMINAL = Recipe()
_ALIGNMENTS = tuple(2**bits for bits in range(10))
"""Up to the 512 bytes to which torch aligns CUDA memory."""
ITEM_SIZES = {
    **dict.fromkeys(("bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("int16", "float16", "bfloat16"), 2),
    **{"int32": 4, "float32": 4, "int64": 8, "float64": 8},
}
_LARGE = 1e4
"""What an Inf shrinks to, in case the failure only needs a large value."""


@dataclass(frozen=True)
class ArrayInput(InputType[Recipe]):
    """A subclass mutates and builds the values. The fuzzer itself varies and shrinks the layout."""

    stored_in = "tensors"
    local: ClassVar[tuple[str, ...]] = ("transform", "derive", "dead")
    numeric: ClassVar[bool] = False
    """Whether the values are quantities, which may be scaled and shifted, as indices may not."""
    shape: tuple[str, ...]
    dtype: str | None = None
    """None for the case's working dtype."""
    range: tuple[float, float] | None = None
    finite: bool = False
    contiguous: bool = False
    optional: bool = False
    transform: Callable[[Any], Any] | None = None
    derive: Callable[[Any, Dims, int], Any] | None = None
    """A transform that is also given the case's dims and seed."""
    parameter: bool = False
    """A module's state: always contiguous and aligned, and the same from one call to the next."""
    dead: Callable[..., Any] | None = None
    """Gives the mask of the elements that must not matter."""
    has_dead: bool = False
    """Whether `dead` was declared. Unlike the function, this reaches the supervisor."""
    needs: tuple[str, ...] = ()
    special: tuple[str, ...] = ()
    """Those of "nan", "inf" and "-inf" that are valid in spite of `finite` and `range`."""
    dense: tuple[str, ...] = ()
    """The trailing axes that are contiguous, where not all are."""
    align: int = 1
    """Bytes that divide the address of the first element, and each stride that is free."""
    strides_of: str | None = None
    lends_strides: bool = False
    """Whether another input has this one as its `strides_of`."""

    @property
    def floating(self) -> bool:
        return self.numeric and (self.dtype or "float32") in FLOATS

    def admits(self, value: float) -> bool:
        if self.finite and not math.isfinite(value):
            return str(value) in self.special
        return self.range is None or self.range[0] <= value <= self.range[1]

    @property
    def dense_axes(self) -> int:
        return len(self.shape if self.contiguous else self.dense)

    def row_multiple(self, working_dtype: str) -> int:
        """`align` in elements."""
        if self.align == 1:
            return 1
        return max(self.align // item_size(self.dtype or working_dtype), 1)

    def allowed_layout(self, layout: Layout) -> Layout:
        """The layout without the parts that the declaration rules out."""
        if self.contiguous or self.strides_of:
            return Layout(offset=layout.offset)
        if self.lends_strides:  # The other tensor may be written to, or hold no repeats.
            layout = replace(layout, broadcast=())
        return layouts.keeping_dense(layout, len(self.dense)) if self.dense else layout

    def simple_layouts(self, pad: int = 1) -> list[Layout]:
        """The allowed layouts with at most one unusual thing, simplest first."""
        axis = len(self.dense)
        # An offset comes before a pad, which also misaligns rows.
        options = (
            *(
                Layout(),
                Layout(offset=16),
                Layout(offset=1),
                Layout(order=(*range(axis), axis + 1)),
            ),
            Layout(pad=layouts.on_axis(max(axis - 1, 0), pad)),
            *(Layout(step=layouts.on_axis(axis, 2)), Layout(broadcast=(axis,))),
        )
        return [layout for layout in options if self.allowed_layout(layout) == layout]

    def placement(
        self, layout: Layout, shape: tuple[int, ...], dtype: str
    ) -> tuple[tuple[int, ...], int]:
        """The strides and the storage offset, in elements, with the declared alignment."""
        multiple, dense = self.row_multiple(dtype), max(len(self.dense), 1)
        strides = layouts.strides(layout, shape, 1 if self.contiguous else multiple, dense)
        return strides, layouts.rounded_up(layout.offset, multiple)

    def check(self, name: str, dtypes: Collection[str]) -> None:
        self.check_trailing(name, "contiguous", self.dense)

    def check_trailing(self, name: str, argument: str, axes: tuple[str, ...]) -> None:
        if axes and self.shape[-len(axes) :] != axes:
            raise HarnessError(
                f"input {name!r} has {argument}={' '.join(axes)!r}, which is not the end of its"
                f" shape {' '.join(self.shape)!r}"
            )

    def misfit(self, name: str, recipe: Any) -> str | None:
        if isinstance(recipe, Recipe) and self.allowed_layout(recipe.layout) != recipe.layout:
            words = layout_words(replace(recipe.layout, offset=0))
            return f"the harness does not allow {name} {' and '.join(words)}"
        return super().misfit(name, recipe)

    def shape_at(self, dims: Dims) -> tuple[int, ...]:
        return tuple([dims.get(axis) or evaluate(axis, dims) for axis in self.shape])

    def sizes(self) -> Iterable[str]:
        return self.shape

    def admits_dims(self, dims: Dims) -> bool:
        return min(self.shape_at(dims), default=0) >= 0

    def elements(self, dims: Dims) -> int:
        return math.prod(self.shape_at(dims))

    def nominal(self) -> Recipe:
        return _NOMINAL

    def first_recipe(self, context: DrawContext) -> Recipe:
        """What a fresh case starts from, before its mutations."""
        return self.nominal()

    def shrink(self, recipe: Recipe) -> Iterable[Recipe]:
        """Removes one unusual thing from the values, or trades it for a more ordinary one."""
        values, options = recipe.values, [Values()]
        marks = values.marks
        if self.numeric and values != Values(scale=values.scale):
            size = max(_magnitudes(values), default=1.0)
            options += [Values(scale=size)]
            if size > 1 and values != Values(shift=values.shift):
                options += [Values(shift=size)]
        options += [replace(values, marks=marks[:at] + marks[at + 1 :]) for at in range(len(marks))]
        options += [replace(values, pattern="normal", axis=0), replace(values, scale=1.0)]
        options += [replace(values, tied=()), replace(values, bits=None)]
        options += [replace(values, shift=shift) for shift in (0.0, *_towards_one(values.shift))]
        for at, mark in enumerate(marks):
            if math.isinf(value := float(mark.value)):
                options.append(_with_mark(values, at, value=repr(math.copysign(_LARGE, value))))
        return (Recipe(recipe.layout, option) for option in options)

    def reduce(self, recipe: Recipe) -> Iterable[Recipe]:
        values = recipe.values
        options = [replace(values, scale=scale) for scale in _towards_one(values.scale)]
        for at, mark in enumerate(values.marks):
            nearer = _towards_one(float(mark.value))
            options += [_with_mark(values, at, value=repr(value)) for value in nearer]
            options += [_with_mark(values, at, box=box) for box in _smaller_boxes(mark)]
        return (Recipe(recipe.layout, option) for option in options)

    def aspects(self, recipe: Recipe, case: Case) -> Iterable[str]:
        return recipe_aspects(recipe, self.shape_at(case.dims), self.dtype or case.dtype)

    def forced_by_shape(self, name: str, recipe: Recipe, case: Case) -> str | None:
        shape = self.shape_at(case.dims)
        padded = self.placement(Layout(), shape, case.dtype)[0] != layouts.strides(Layout(), shape)
        return f"{name} has rows padded to {self.align} bytes" if padded else None

    def describe(self, name: str, recipe: Recipe, aspect: str, case: Case) -> str:
        if aspect in LAYOUT_ASPECTS:
            offset = layouts.rounded_up(recipe.layout.offset, self.row_multiple(case.dtype))
            return f"{name} {' and '.join(layout_words(replace(recipe.layout, offset=offset)))}"
        reach = max(map(abs, self.range)) if self.range else math.inf
        return f"{name} {', '.join(values_words(recipe.values, reach, self.dtype or case.dtype))}"


def layout_fields(shape: tuple[str, ...], contiguous: object, align: object) -> dict[str, Any]:
    """The fields of an `ArrayInput` for the arguments `contiguous` and `align`."""
    if align is not None and (type(align) is not int or align not in _ALIGNMENTS):
        raise HarnessError(
            f"align is in bytes, a power of two up to {_ALIGNMENTS[-1]}, not {align!r}"
        )
    dense = split_shape(contiguous) if isinstance(contiguous, str | tuple | list) else None
    whole = bool(contiguous) if dense is None else dense == shape
    return {"contiguous": whole, "dense": () if whole else dense or (), "align": align or 1}


def item_size(dtype: str) -> int:
    return ITEM_SIZES[dtype]


def holds(dtype: str, special: float) -> bool:
    """Whether the dtype has this NaN or Inf."""
    return dtype in FLOATS and (math.isnan(special) or FLOATS[dtype].has_infinity)


def recipe_aspects(recipe: Recipe, shape: tuple[int, ...] | None, dtype: str) -> Iterable[str]:
    """At most one of the layout and one of the values. An upstream gradient's shape is None."""
    return filter(
        None, (_layout_aspect(recipe.layout, shape), _values_aspect(recipe.values, dtype))
    )


def _magnitudes(values: Values) -> list[float]:
    """The sizes, zero aside, of the finite values that a recipe produces."""
    sizes = (
        max(abs(values.scale), abs(values.shift)),
        *(abs(float(m.value)) for m in values.marks),
    )
    return [size for size in sizes if 0 < size < math.inf]


def _layout_aspect(layout: Layout, shape: tuple[int, ...] | None) -> str | None:
    if layout == Layout():
        return None
    if shape is None:
        strided = layout.order or layout.pad or layout.step or layout.broadcast
        return "far" if layout.far is not None else "strides" if strided else "offset"
    actual = strides(layout, shape)
    if any(stride * (size - 1) >= FAR for stride, size in zip(actual, shape, strict=True)):
        return "far"
    if actual != strides(Layout(), shape):
        return "strides"
    return "offset" if layout.offset else None


def _values_aspect(values: Values, dtype: str) -> str | None:
    if dtype in FLOATS and any(
        size < FLOATS[dtype].smallest_normal for size in _magnitudes(values)
    ):
        return "subnormal"
    if any(not math.isfinite(storable(float(mark.value), dtype)) for mark in values.marks):
        return "nonfinite"
    return "values" if values != Values() else None


def _with_mark(values: Values, at: int, **changes: Any) -> Values:
    changed = replace(values.marks[at], **changes)
    return replace(values, marks=(*values.marks[:at], changed, *values.marks[at + 1 :]))


def _towards_one(value: float) -> list[float]:
    if not 0 < abs(value) < math.inf:
        return []
    exponent = math.log2(abs(value))
    shares = dict.fromkeys(int(exponent * share) for share in (0.25, 0.5, 0.75))
    return [math.copysign(2.0**power, value) for power in shares if abs(power) < abs(exponent)]


def _smaller_boxes(mark: Mark) -> Iterator[tuple]:
    """Marks at an edge stay there however the dims shrink."""
    for at, span in enumerate(mark.box):
        if span is not None and span not in ((0, 1), (-1, 1)):
            shorter = [(span[0], span[1] // 2)] if 1 < span[1] < 2**31 else []
            shorter += [(0, -1)] if span[0] == 0 and span[1] > 1 else []
            for simpler in ((0, 1), (-1, 1), *shorter):
                yield (*mark.box[:at], simpler, *mark.box[at + 1 :])
