"""Witnesses: runs of the reference that err as a correct kernel may, and the budget they give."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from fuzzkern.errors import HarnessError
from fuzzkern.execution import places
from fuzzkern.execution.call import Call, Operand
from fuzzkern.execution.clock import Clock, Phase
from fuzzkern.execution.reference import Evaluation, Expected
from fuzzkern.execution.trace import TooCostly
from fuzzkern.oracle.noise import MARGIN, STYLES, Arithmetic, Noise, Style
from fuzzkern.oracle.operators import finite_size, is_float
from fuzzkern.oracle.recomputing import Recomputing
from fuzzkern.oracle.rounding import Rounding, held_in
from fuzzkern.spec.dtypes import FLOATS, Format, dtype_name, is_narrow
from fuzzkern.spec.loading import describe
from fuzzkern.spec.target import Function, Target

Results = dict[str, torch.Tensor]
MODEL_TURNS = len(STYLES)
_REFERENCE_TURNS = 2
_OPERATOR_COST = 150.0
"""Estimated microseconds, with the noise."""
_HELD_SHARE = 2.0**-10


@dataclass
class Spread:
    """How far the witnesses so far have strayed at each element of one result."""

    deviation: torch.Tensor
    """Infinite where they disagree with the reference on NaN, Inf or an integer."""
    unflushed: torch.Tensor
    """The same, over the witnesses that keep subnormals."""
    overflowed: bool = False


class Witnesses:
    def __init__(
        self, target: Target, call: Call, expected: Expected, arithmetic: Arithmetic, clock: Clock
    ) -> None:
        self._target, self._call, self._expected = target, call, expected
        self._arithmetic, self._clock = arithmetic, clock
        self.count = 0
        self.cost = 0.0
        self.rounds = False
        """Whether the reference rounds to whole numbers."""
        self._extras = 0
        self._turns = {False: 0, True: 0}
        self.spreads = {
            place: Spread(*torch.zeros((2, *want.shape), dtype=torch.float64, device=want.device))
            for place, want in expected.results.items()
        }

    def add(self, gradients: bool, allowance: float = math.inf) -> None:
        """Runs one more. A declared `witness` goes first, as the reference may be far slower.

        Raises TooCostly once all so far have cost more than `allowance`.
        """
        model = self._target.witness
        by_model = model is not None and self.count % (MODEL_TURNS + _REFERENCE_TURNS) < MODEL_TURNS
        style = STYLES[self._turns[by_model] % len(STYLES)]
        self._turns[by_model] += 1
        self.count += 1
        self._clock.enter(Phase.OURS)
        function = model if model and by_model else self._target.reference
        try:
            results, overflows, narrow = self._run(function, style, gradients, allowance)
        except HarnessError:
            raise
        except TooCostly:
            self.count, self.cost = self.count - 1, max(self.cost, allowance)
            self._turns[by_model] -= 1
            raise
        except Exception as error:
            if by_model:
                self._exact_model()
            # Noise broke an assertion or a data-dependent shape: the case sits on an edge.
            raise Unsettled(f"the reference raised under rounding noise: {error!r}") from error
        if style.gain < 1 and (narrow or self._arithmetic.roundoff < 2.0**-30):
            return
        for place, got in results.items():
            self._note(place, got, style, by_model)
            self.spreads[place].overflowed |= not by_model and overflows[places.is_gradient(place)]

    def add_extra(self, style: Style, gradients: bool) -> None:
        """Runs the reference in a style that is kept for errors that the others leave open."""
        self._clock.enter(Phase.OURS)
        self._extras += 1
        try:
            results, overflows, _ = self._run(self._target.reference, style, gradients)
        except Exception as error:
            raise Unsettled(f"the reference raised under rounding noise: {error!r}") from error
        for place, got in results.items():
            self._note(place, got, style, by_model=False)
            if style.recomputes and places.is_gradient(place):
                self.spreads[place].overflowed |= overflows[True]

    def add_held(self) -> None:
        """The reference on scalars as a kernel holds them: 1 - 0.999 is off by 200 roundoffs."""
        scalars = {n: v for n, v in self._call.arguments.items() if type(v) in (float, tuple, list)}
        held = tree_map_only(float, partial(held_in, dtype="float32"), scalars)
        if self._call.dtype == "float64" or held == scalars:
            return
        self._clock.enter(Phase.OURS)
        evaluation = Evaluation(self._target, self._call)
        evaluation.arguments |= held
        try:
            results = evaluation.forward(self._target.reference)
            results |= evaluation.backward(self._expected.dtypes)
        except Exception:  # The reference takes the scalar for a key or a count.
            return
        for place, want in self._expected.results.items():
            if is_float(got := results.get(place)) and got.shape == want.shape and want.numel():
                # A larger change is another branch, or a digit that the kernel needed to keep.
                if finite_size(got - want).max() <= _HELD_SHARE * finite_size(want).max():
                    sound = got.isfinite() & want.isfinite()
                    self._note(place, got.where(sound, want), Style(), by_model=False)

    def add_native(self) -> None:
        """Takes torch's own result for one more witness."""
        assert self._target.native is not None
        self._clock.enter(Phase.OURS)
        arguments = self._call.bind(
            lambda _, own: own.values.clone(memory_format=torch.contiguous_format)
        )
        try:
            outputs = places.outputs_of(self._target.native(**arguments))
        except Exception as error:  # Some operators have no half version.
            raise Unsettled(f"torch itself cannot run this case: {error!r}") from error
        for position, got in enumerate(outputs):
            if got is not None:
                self._note(places.output(position), got, Style(), by_model=False)

    def _run(
        self, function: Function, style: Style, gradients: bool, allowance: float = math.inf
    ) -> tuple[Results, tuple[bool, bool], bool]:
        evaluation, noise = (
            Evaluation(self._target, self._call),
            Noise(style, self.count + self._extras),
        )
        mode = Recomputing if style.recomputes else Rounding
        rounding = mode(self._arithmetic, noise, evaluation.arguments.values(), self._call.dtype)
        rounding.watches &= function is self._target.reference  # A model's overflow excuses none.
        self._round_each_use(evaluation.arguments, noise)
        rounding.most_operators = (allowance - self.cost) / _OPERATOR_COST

        def unpack(saved: torch.Tensor) -> torch.Tensor:
            with torch._C._DisableTorchDispatch():
                return rounding.restored(saved)

        @contextlib.contextmanager
        def noisy() -> Iterator[None]:
            with sdpa_kernel(SDPBackend.MATH), rounding:
                yield

        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack), noisy():
            results = evaluation.forward(function)
        forward_overflowed = rounding.overflowed()
        if gradients:
            rounding.backward = True
            results |= evaluation.backward(self._expected.dtypes, noisy)
        self.cost += rounding.operators * _OPERATOR_COST
        self.rounds |= rounding.whole.rounds
        return results, (forward_overflowed, rounding.overflowed()), rounding.narrow

    def _round_each_use(self, arguments: dict[str, Any], noise: Noise) -> None:
        """For a tensor passed twice, autograd adds two gradients that are each in its dtype."""

        def rounded(gradient: torch.Tensor | None, narrow: Format) -> torch.Tensor | None:
            if gradient is None:
                return None
            with torch._C._DisableTorchDispatch():
                cut = noise.coarsened(gradient, narrow)
                return torch.where(cut.abs() > narrow.largest, cut * math.inf, cut)

        given = list(self._call.arguments.values())
        for name, own in self._call.arguments.items():
            if isinstance(own, Operand) and arguments[name].requires_grad and given.count(own) > 1:
                if is_narrow(dtype := dtype_name(own.values.dtype)):
                    arguments[name] = arguments[name].view_as(own.values)
                    arguments[name].register_hook(partial(rounded, narrow=FLOATS[dtype]))

    def _note(self, place: str, got: torch.Tensor, style: Style, by_model: bool) -> None:
        want, spread = self._expected.results.get(place), self.spreads.get(place)
        if want is None or spread is None or got.shape != want.shape:
            if by_model:
                self._exact_model()
            raise Unsettled("rounding noise changed the shape of a result")
        if not want.is_floating_point():
            deviation = torch.where(got == want, 0.0, math.inf)
        else:
            deviation = (got.double() - want).abs().nan_to_num(math.inf, math.inf) / style.gain
            deviation.masked_fill_((got == want) | (got.isnan() & want.isnan()), 0)
        if by_model:  # A model may turn Inf into NaN, but cannot excuse making or losing either.
            deviation = deviation.masked_fill(got.isfinite() != want.isfinite(), 0)
        torch.maximum(spread.deviation, deviation, out=spread.deviation)
        if not style.flush:
            torch.maximum(spread.unflushed, deviation, out=spread.unflushed)

    def check_model(self) -> None:
        """A model that is not the reference's equal in float64 could excuse a bug."""
        gradients = any(map(places.is_gradient, self.spreads))
        noisy: list[Results] = []
        for place, got in self._exact_model().items():
            want = self._expected.results[place].double()
            gap = (got.double() - want).abs().nan_to_num(0, 0)
            plain = (
                want.abs() * 2.0**-30 + self.spreads[place].deviation.nan_to_num(0, 0) * 2.0**-16
            )
            if not (gap > plain).any():
                continue
            # The model's own float64 error is about 2^-29 of its error under float32 noise.
            noisy = noisy or [self._run(self._model, style, gradients)[0] for style in STYLES[:3]]
            own = torch.stack([(n[place] - got).abs().nan_to_num(math.inf) for n in noisy]).amax(0)
            excess = gap - own / MARGIN - want.abs().nan_to_num(0, 0) * 2.0**-24 - 2.0**-102
            if (excess > 0).any():
                at = int(excess.argmax())
                raise self._broken(
                    f"its {place} is {got.flatten()[at]:.9g} where the reference has"
                    f" {want.flatten()[at]:.9g}"
                )

    @property
    def _model(self) -> Function:
        assert self._target.witness is not None
        return self._target.witness

    def _exact_model(self) -> Results:
        evaluation = Evaluation(self._target, self._call)
        try:
            results = evaluation.forward(self._model)
            results |= evaluation.backward(self._expected.dtypes)
        except Exception as error:
            raise HarnessError(f"{describe(error, self._target.file)} (in the witness)") from error
        shapes = {place: got.shape for place, got in results.items()}
        if shapes != {place: want.shape for place, want in self._expected.results.items()}:
            raise self._broken("its results have other shapes")
        return results

    def _broken(self, why: str) -> HarnessError:
        where = f"{self._target.file}:{self._target.line}"
        return HarnessError(f"{where}: the witness must equal the reference in float64, but {why}")

    def kinks(self, budgets: Results) -> set[str]:
        """Gradients that jump when the inputs barely move: at a tie, any subgradient is right."""
        noise = Noise(Style(), 0)
        nudges = {
            name: (own.values.double().abs().nan_to_num(0, 0) * 2.0**-44 + 2.0**-200)
            * noise.scatter(own.values)
            for name, own in self._call.operands()
        }
        found = set()
        for sign in (1, -1):
            nudged = self._call.mapped(lambda name, x, sign=sign: x.double() + sign * nudges[name])  # type: ignore[misc]
            evaluation = Evaluation(self._target, nudged)
            try:
                evaluation.forward(self._target.reference)
                results = evaluation.backward(self._expected.dtypes)
            except Exception:  # The nudge left the reference's domain, which says nothing.
                continue
            for place, budget in budgets.items():
                if ((results[place] - self._expected.results[place]).abs() > budget).any():
                    found.add(place)
        return found


class Unsettled(Exception):
    """The witnesses cannot give this case a budget."""
