"""What has been inferred about a pair of models. Harnesses store it, so its keys are published."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fuzzkern.model.dtypes import INTEGERS
from fuzzkern.model.shapes import Dims, evaluate

Form = Literal["same", "reshaped", "transposed"]
Role = Literal["", "codes", "scales"]
"""In a quantised task: packed integers that may hold any bits, or the scales of codes."""
BYTES_PER_ELEMENT = 128
"""What the oracle's float64 copies, witnesses and guarded buffers take for each element."""


@dataclass(frozen=True)
class Size:
    """A free dimension."""

    literals: list[int]
    """The reference's integer literals that it stands for, by position."""
    declared: int
    low: int
    step: int
    """The reference takes only multiples of this."""
    factors: list[int] = field(default_factory=list)
    """Each literal is so many times the dim. Empty if all are equal to it."""
    axis: list[int] = field(default_factory=list)
    """An input's position and axis, for a dim that has no literal: a total of random lengths, say.
    It is free of the other dims, as far as the inputs' structure allows."""

    def values(self, size: int) -> list[tuple[int, int]]:
        """Each literal's position, and its value when the dim has this size."""
        factors = self.factors or [1] * len(self.literals)
        return [(at, factor * size) for at, factor in zip(self.literals, factors, strict=True)]


@dataclass(frozen=True)
class Argument:
    """A tensor or a number among what `get_inputs` returns."""

    position: int
    shape: list[str] | None = None
    """None for a number."""
    dtype: str | None = None
    """None for the working dtype."""
    order: list[int] = field(default_factory=list)
    """The declared layout, as in `Layout.order`."""
    pattern: str = "normal"
    """The value pattern nearest to what `get_inputs` draws."""
    derived: bool = False
    """It has a structure or a range, such as a triangle or class labels, which has to be kept."""
    draw: int | None = None
    """For a derived one: the random draw of `get_inputs` that the fuzzer's values replace."""
    constant: bool = False
    """A derived one that has nothing random in it, and so is never varied."""
    overwritten: bool = False
    """The reference changes it."""
    scale: float = 1.0
    shift: float = 0.0
    """Where `get_inputs` scales or shifts a draw, the fuzzer's values are treated likewise."""
    special: list[str] = field(default_factory=list)
    """The non-finite values that a derived one holds, as a mask does."""
    role: Role = ""
    numbers: list[int | float] = field(default_factory=list)
    """For a number: the values that the task gives it, if there are several."""
    is_number: bool = False
    """It is an int that `get_inputs` computes from its draws. A case holds it as a 0-d tensor."""


@dataclass(frozen=True)
class State:
    """A parameter or buffer of the reference."""

    path: str
    shape: list[str]
    variable: bool
    """It may hold any values, unlike a mask or a table."""
    overwritten: bool = False
    dtype: str | None = None
    """None for the working dtype."""
    role: Role = ""


@dataclass(frozen=True)
class Link:
    """A tensor of the candidate that stands for one of the reference's."""

    path: str
    form: Form = "same"
    varied: bool = True
    """If not, it keeps the values that the reference's constructor gives it."""


@dataclass(frozen=True)
class Match:
    guesses: list[dict[str, Link]]
    """The likeliest first."""
    doubt: str
    """Why a disagreement under these links would prove nothing; empty if it would."""
    certain: dict[str, Link] | None = None
    """The links that are in no doubt, if the other tensors start equal in both models and so need
    none. A disagreement under these proves a mistake."""


@dataclass(frozen=True)
class Plan:
    sizes: dict[str, Size]
    arguments: dict[str, Argument]
    state: dict[str, State]
    dtypes: list[str]
    """The declared one first."""
    outputs: list[str | None]
    """Each one's dtype, as in `out_dtype`."""
    precision: str | None
    """What torch's defaults allow in float32."""
    reduced: dict[str, int]
    """The size at which most cases run. It is the declared one, if that is small."""
    smaller: dict[str, int]
    """Replaces `reduced` for a kernel that is slow in Triton's interpreter."""
    largest: dict[str, int]
    """The nearest to the declared size that fits the memory cap."""
    elements: int
    """The most that a case may hold at once."""
    training: list[bool] = field(default_factory=lambda: [False])
    """The modes in which the pair is compared."""
    stateful: bool = False
    """The reference answers a second call differently, so every call gets new models."""
    links: dict[str, Link] = field(default_factory=dict)
    importable: bool = True
    """If not, importing the candidate ends the process, so it has to be part of the call."""
    structure: dict[str, str] = field(default_factory=dict)
    """Source such as `fk.lengths(...)` for lengths, offsets, indices and masks, and for the further
    inputs from which those are derived."""
    where: list[list[str]] = field(default_factory=list)
    """Pairs of sizes, of which the first is at most the second."""
    updated: list[str] = field(default_factory=list)
    """The inputs and buffers whose final values are compared."""
    grad: list[str] = field(default_factory=list)
    """The inputs and parameters whose gradients are compared."""
    backward: bool = False
    """The task is to compute gradients, so that every case asks for them."""
    contiguous: bool = False
    """The task promises contiguous inputs."""
    workloads: list[dict[str, int]] = field(default_factory=list)
    """Further sizes that the task declares."""
    accepted: list[dict[str, int]] = field(default_factory=list)
    """Reduced sizes that the candidate takes, so that an exception there is no refusal."""
    loops: bool = False
    """The reference has a long Python loop, which any kernel replaces by another algorithm."""
    longest: dict[str, int] = field(default_factory=dict, kw_only=True)
    """For the dims along which torch's recurrent operators step: the longest that is quick."""
    draws: bool = field(default=False, kw_only=True)
    """The reference's `forward` draws random numbers, which the candidate has to draw too."""
    lists: list[int] = field(default_factory=list, kw_only=True)
    """The positions of arguments that a case holds as tensors, and that the models get as lists."""
    takes_floats: bool = False
    """The reference gives the same result if integer and bool inputs are cast to floats."""
    float_inputs: bool = False
    """The candidate gets them so cast, as KernelBench passes them."""
    skews: bool = False
    """Some integers come only from `get_inputs`, whose draws are skewed by the case's seed."""

    @property
    def declared(self) -> Dims:
        return {name: size.declared for name, size in self.sizes.items()}

    @property
    def has_free_axes(self) -> bool:
        return any(size.axis for size in self.sizes.values())

    @property
    def undeclared_integers(self) -> list[str]:
        """The integer and bool inputs whose values only the case's seed changes, if anything."""
        return [
            name
            for name, each in self.arguments.items()
            if each.dtype in INTEGERS and each.draw is None
            if not (each.role or each.is_number or name in self.structure)
        ]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Plan:
        kinds = {"sizes": Size, "arguments": Argument, "state": State, "links": Link}
        nested: dict[str, Any] = {
            key: {name: kind(**fields) for name, fields in data[key].items()}
            for key, kind in kinds.items()
        }
        return cls(**data | nested)


def holds(where: Iterable[Sequence[str]], dims: Dims) -> bool:
    return all(evaluate(less, dims) <= evaluate(more, dims) for less, more in where)
