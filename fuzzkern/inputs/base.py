"""`InputType`: all that the fuzzer knows about one kind of argument."""

from __future__ import annotations

import inspect
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from fuzzkern.errors import HarnessError
from fuzzkern.model.case import Case, Scalar, tuples
from fuzzkern.model.names import unknown
from fuzzkern.model.shapes import Dim, Dims

if TYPE_CHECKING:
    import torch

R = TypeVar("R")
_TYPES: dict[str, type[InputType]] = {}


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor argument. The kernel gets a copy of `values` with these strides and this offset."""

    values: torch.Tensor
    strides: tuple[int, ...]
    offset: int = 0
    logical: Operand | None = None
    """What the reference gets, if that differs: zeros in dead elements, or dequantised values."""
    dead: torch.Tensor | None = None
    """True at the elements that must not matter. It has the shape of `values`."""
    shown_as: torch.dtype | None = None
    """For dequantised values, which are exact only in float64: the dtype that a reference sees."""

    @property
    def dtype(self) -> torch.dtype:
        return self.shown_as or self.values.dtype

    @property
    def is_dequantised(self) -> bool:
        """Whether the kernel gets codes, and the reference the numbers that they stand for."""
        return self.logical is not None and self.logical.shown_as is not None

    @classmethod
    def like(cls, tensor: torch.Tensor) -> Operand:
        return cls(tensor.detach().contiguous(), tensor.stride(), int(tensor.storage_offset()))


def item_name(name: str, position: int) -> str:
    """The name of one item of a list input, as in messages: `params[2]`."""
    return f"{name}[{position}]"


def input_name(name: str) -> str:
    """The declared input to which an operand belongs: `params` for `params[2]`."""
    return name.partition("[")[0]


class Declaration(NamedTuple):
    """What `linked` may know of the rest of the harness."""

    inputs: Mapping[str, InputType]
    dims: Mapping[str, Dim]
    references: Sequence[Callable[..., Any]]
    """The reference, and the witness and fast reference if there are any."""

    def takers(self, name: str) -> list[bool]:
        """For each of `references`, whether it is passed this input."""
        return [_takes(function, name) for function in self.references]


def _takes(function: Callable[..., Any], name: str) -> bool:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A builtin, which does not publish its parameters.
        return True
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


class DrawContext(NamedTuple):
    """What `generate` and `mutate` may use."""

    case: Case
    rng: random.Random
    integers: Sequence[int]
    """These and `reals` are constants found in the target's code."""
    reals: Sequence[float]
    shape: tuple[int, ...] = ()
    """The shape of the array that is being mutated."""


class BuildContext(NamedTuple):
    """What `build` may use. Its random seed is `case.seed_for(name)`."""

    name: str
    case: Case
    device: str
    inplace: bool
    built: Mapping[str, Any]
    """The arguments built so far, which include those in `needs`. Dead elements hold zeros."""
    admits: Callable[[Dims], bool] = lambda dims: True
    """Whether the harness accepts these dims."""


class HarnessFunctionRaised(Exception):
    """The harness's function of this role, such as "transform", raised while building an input."""


class InputType(ABC, Generic[R]):
    """A declared argument, as a frozen dataclass. A case holds a recipe `R` for its value.

    A recipe is a Scalar, a `Recipe` or a tuple of recipes, and must build at any dims. The
    supervisor uses these objects too, so only `build` may import torch, and only when called.
    """

    tag: ClassVar[str]
    """Names the type in JSON and in findings, so never rename it. Setting it registers the type."""
    aspect: ClassVar[str] = ""
    """What findings call a recipe that is not the nominal one, if not the tag."""
    stored_in: ClassVar[str | None] = "extras"
    """The field of `Case` that holds the recipe, or None if there is no recipe."""
    local: ClassVar[tuple[str, ...]] = ()
    """Fields that hold the harness's functions or objects. Only workers have their values."""
    needs: tuple[str, ...] = ()
    """The inputs that must be built before this one."""
    optional: bool = False
    """Whether the recipe None passes None. Of the methods, only `misfit` and `literal` get it."""
    labels: tuple[Scalar, ...] = ()
    """Recipes that every run has to exercise."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "tag" in vars(cls) and _TYPES.setdefault(cls.tag, cls).__name__ != cls.__name__:
            raise HarnessError(f"two input types have the tag {cls.tag!r}")

    @property
    def floating(self) -> bool:
        """Whether it is one tensor of floats, for which a gradient can be asked."""
        return False

    @property
    def innermost(self) -> InputType:
        """The type of a list's items, and otherwise the type itself."""
        return self

    def sizes(self) -> Iterable[str]:
        """The expressions over dims that the declaration uses."""
        return ()

    def linked(self, name: str, declaration: Declaration) -> InputType:
        """The input, completed with what it takes from the others, as scales take their shape."""
        return self

    def check(self, name: str, dtypes: Collection[str]) -> None:
        """Raises HarnessError if the declaration is unusable with these working dtypes."""

    def admits_dims(self, dims: Dims) -> bool:
        return True

    def requirement(self) -> str:
        """What `admits_dims` asks for, in words that follow "input 'x' needs"."""
        return f"valid sizes for {', '.join(self.sizes())}"

    def elements(self, dims: Dims) -> int:
        """How many elements count towards the limit on a case's size."""
        return 0

    @abstractmethod
    def nominal(self) -> R:
        """The recipe of the most ordinary value."""

    def generate(self, context: DrawContext) -> R:
        """A random recipe for a fresh case."""
        return self.mutate(self.nominal(), context)

    @abstractmethod
    def mutate(self, recipe: R, context: DrawContext) -> R:
        """The recipe with one random change."""

    def shrink(self, recipe: R) -> Iterable[R]:
        """More ordinary recipes, boldest first. One is kept if the case fails in a like way."""
        return [self.nominal()] if recipe != self.nominal() else []

    def reduce(self, recipe: R) -> Iterable[R]:
        """Recipes with smaller or rounder numbers. One is kept only if the symptom is the same."""
        return ()

    @abstractmethod
    def build(self, recipe: R, context: BuildContext) -> Any:
        """The argument: an `Operand` for a tensor, a list of them, or else the Python value."""

    def interpreted(self, operand: Operand, context: BuildContext) -> Operand:
        """The operand with its `logical` and `dead`. It may come from `build` or `fk.check`."""
        return operand

    def misfit(self, name: str, recipe: Any) -> str | None:
        """Why a recipe that was stored or written by hand cannot be used, or None if it can."""
        allowed = (recipe is None and self.optional) or self.allows(recipe)
        return None if allowed else f"the harness does not allow {name}={recipe!r}"

    def allows(self, recipe: Any) -> bool:
        """Whether this value, which may come from any JSON, is a recipe that `build` can take."""
        return recipe is not None

    def aspects(self, recipe: R, case: Case) -> Iterable[str]:
        """The ways in which the recipe is unusual. Findings are told apart by these."""
        return [self.aspect or self.tag] if recipe != self.nominal() else []

    def describe(self, name: str, recipe: R, aspect: str, case: Case) -> str:
        """One of the recipe's aspects in words, for a finding's "depends on"."""
        return f"{name}={recipe!r}"

    def forced_by_shape(self, name: str, recipe: R, case: Case) -> str | None:
        """What small dims force on the values, in words, since that may be the real cause."""
        return None

    def literal(self, recipe: R, argument: Any) -> str:
        """Source for an exported script, where `build` gave no `Operand`."""
        return repr(argument)

    def from_literal(self, value: Any) -> Any:
        """The argument for a value, other than a tensor, that is given to `fk.check`."""
        return value

    def to_json(self) -> dict[str, Any]:
        return {"tag": self.tag} | {k: v for k, v in vars(self).items() if k not in self.local}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> InputType:
        return cls(**{key: tuples(value) for key, value in fields.items() if key != "tag"})


def link(
    inputs: Mapping[str, InputType], dims: Mapping[str, Dim], *references: Any
) -> dict[str, InputType]:
    """Each input after `InputType.linked`. Of `references`, only the functions count."""
    declaration = Declaration(inputs, dims, [each for each in references if callable(each)])
    return {name: spec.linked(name, declaration) for name, spec in inputs.items()}


def from_json(data: Mapping[str, Any]) -> Any:
    """The input that `to_json` described, without its local fields."""
    if data["tag"] not in _TYPES:
        raise HarnessError(unknown("input type", data["tag"], _TYPES))
    return _TYPES[data["tag"]].from_fields(data)


def interval(what: str, bounds: object) -> tuple[float, float]:
    match bounds:
        case (int() | float() as low, int() | float() as high) if low <= high:
            return low, high
    raise HarnessError(f"{what} needs two numbers with low <= high, not {bounds!r}")
