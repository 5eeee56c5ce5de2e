"""Witnesses: runs of the reference that err as a correct kernel may, and the budget they give."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from fuzzkern.errors import HarnessError
from fuzzkern.harness.target import Function, Target
from fuzzkern.model import places
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.dtypes import FLOATS, Format, dtype_name, is_narrow
from fuzzkern.model.trace import TooCostly
from fuzzkern.oracle.casts import CAST_MARGIN, Casting
from fuzzkern.oracle.noise import MARGIN, STYLES, Arithmetic, Noise, Style
from fuzzkern.oracle.operators import finite_size, is_float
from fuzzkern.oracle.quotients import DefinedQuotients
from fuzzkern.oracle.recomputing import Recomputing
from fuzzkern.oracle.rounding import Rounding, held_in
from fuzzkern.runtime.call import Call, Operand
from fuzzkern.runtime.modes import Meter
from fuzzkern.runtime.reference.evaluation import Change, Evaluation, run_natively
from fuzzkern.runtime.reference.expected import Expected, run_reference
from fuzzkern.runtime.reference.widening import Widening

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
        self.casts = False
        """Whether it uses the result of a cast down."""
        self.failure = ""
        """Why a witness gave no result, if one did not."""
        self.failures = 0
        """How many of `count` gave none."""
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
        except TooCostly:
            self.count, self.cost = self.count - 1, max(self.cost, allowance)
            self._turns[by_model] -= 1
            raise
        except _Broken as reason:
            if by_model:
                self._exact_model()
            self.failure, self.failures = str(reason), self.failures + 1
            return
        if style.gain < 1 and (narrow or self._arithmetic.roundoff < 2.0**-30):
            return
        for place, got in results.items():
            self._note(place, got, style, by_model)
            self.spreads[place].overflowed |= not by_model and overflows[places.is_gradient(place)]

    def add_extra(self, style: Style, gradients: bool, literal: bool = False) -> None:
        """Runs the reference in a style that is kept for errors that the others leave open.

        With `literal`, it makes its casts down just as torch does.
        """
        self._clock.enter(Phase.OURS)
        self._extras += 1
        try:
            results, overflows, _ = self._run(
                self._target.reference, style, gradients, literal=literal
            )
        except _Broken as reason:
            self.failure = str(reason)
            return
        scaled = replace(style, gain=MARGIN / CAST_MARGIN) if literal else style
        for place, got in results.items():
            self._note(place, got, scaled, by_model=False)
            if style.recomputes and places.is_gradient(place):
                self.spreads[place].overflowed |= overflows[True]

    def add_held(self) -> None:
        """The reference on scalars as a kernel holds them: 1 - 0.999 is off by 200 roundoffs."""
        scalars = {n: v for n, v in self._call.arguments.items() if type(v) in (float, tuple, list)}
        held = tree_map_only(float, partial(held_in, dtype="float32"), scalars)
        if self._call.dtype == "float64" or held == scalars:
            return
        self._clock.enter(Phase.OURS)
        evaluation = self.noiseless()
        evaluation.arguments |= held
        try:
            results = evaluation.forward(self._target.reference)
            results |= evaluation.backward(self._expected.dtypes)
        except ReferenceRaised:  # The reference takes the scalar for a key or a count.
            return
        for place, want in self._expected.results.items():
            if is_float(got := results.get(place)) and got.shape == want.shape and want.numel():
                # A larger change is another branch, or a digit that the kernel needed to keep.
                if finite_size(got - want).max() <= _HELD_SHARE * finite_size(want).max():
                    sound = got.isfinite() & want.isfinite()
                    self._note(place, got.where(sound, want), Style(), by_model=False)

    def add_native(self) -> None:
        """Takes torch's own result for one more witness: the audit's, or else the reference's."""
        self._clock.enter(Phase.OURS)
        function = self._target.native or self._target.reference
        try:
            outputs = run_natively(self._target, self._call, function)
        except ReferenceRaised as error:  # Some operators have no half version.
            self.failure = self.failure or f"{error} (torch itself cannot run this case)"
            return
        for position, got in enumerate(outputs):
            want = self._expected.results.get(place := places.output(position))
            if isinstance(got, torch.Tensor) and want is not None and got.shape == want.shape:
                self._note(place, got.detach().to(want.device), Style(), by_model=False)

    def noiseless(self, change: Change | None = None) -> Evaluation:
        """For another exact run of the reference, perhaps on changed inputs."""
        mode = Widening(Meter(self._call.device).__torch_dispatch__) if self._widened else None
        return Evaluation(self._target, self._call, mode, change)

    def with_defined_quotients(self) -> Results:
        """The reference's outputs if 0 / 0 is 0. An infinite input is made NaN, and stays so."""
        self._clock.enter(Phase.OURS)
        quotients = DefinedQuotients()
        mode = Widening(quotients.__torch_dispatch__) if self._widened else quotients
        evaluation = Evaluation(
            self._target, self._call, mode, lambda _, x: x.masked_fill(x.isinf(), math.nan)
        )
        try:
            with sdpa_kernel(SDPBackend.MATH):
                return evaluation.forward(self._target.reference)
        except ReferenceRaised:  # Then nothing is excused.
            return {}

    @cached_property
    def _widened(self) -> bool:
        """Whether the slow reference has to be widened."""
        if not self._expected.fused:
            return self._expected.widened
        try:
            return run_reference(self._target, replace(self._call, grad=()), math.inf).widened
        except ReferenceRaised:  # Each witness will show it.
            return False

    def _run(
        self,
        function: Function,
        style: Style,
        gradients: bool,
        allowance: float = math.inf,
        literal: bool = False,
    ) -> tuple[Results, tuple[bool, bool], bool]:
        """The results, whether each pass overflowed, and whether any of it was not float64."""
        noise, is_reference = (
            Noise(style, self.count + self._extras),
            function is self._target.reference,
        )
        mode = Recomputing if style.recomputes else Rounding
        rounding, casting = mode(self._arithmetic, noise, self._call.dtype), None
        rounding.watches &= is_reference  # A model's overflow excuses none.
        rounding.most_operators = (allowance - self.cost) / _OPERATOR_COST
        if self._widened if is_reference else self._expected.widened:
            working = {operand.values.dtype for _, operand in self._call.operands()}
            working.add(getattr(torch, self._call.dtype))
            casting = Casting(rounding, noise, working, self._expected.dtypes, literal)
        evaluation = Evaluation(self._target, self._call, casting or rounding)
        for argument in filter(is_float, evaluation.arguments.values()):
            rounding.add_input(evaluation.wide(argument))
        self._round_each_use(evaluation, noise)
        unpack = partial(evaluation.changed, change=rounding.restored)
        try:
            with sdpa_kernel(SDPBackend.MATH), np.errstate(all="ignore"):
                with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
                    results = evaluation.forward(function)
                self._check_shapes(results)
                forward_overflowed = rounding.overflowed()
                if gradients:
                    rounding.backward = True
                    results |= evaluation.backward(self._expected.dtypes)
        except ReferenceRaised as error:
            raise _Broken(f"{error} (in the reference, under rounding noise)") from error
        finally:
            self.cost += rounding.operators * _OPERATOR_COST
        self.rounds |= rounding.whole.rounds
        self.casts |= casting is not None and casting.rounded
        results = {place: got for place, got in results.items() if place in self.spreads}
        return results, (forward_overflowed, rounding.overflowed()), rounding.narrow

    def _check_shapes(self, results: Results) -> None:
        for place, got in results.items():
            want = self._expected.results.get(place)
            if want is None or got.shape != want.shape:
                where = f"{self._target.file}:{self._target.line}"
                raise _Broken(
                    f"{where}: rounding noise changes the shape of the reference's {place}"
                )

    def _round_each_use(self, evaluation: Evaluation, noise: Noise) -> None:
        """For a tensor passed twice, autograd adds two gradients that are each in its dtype."""

        def cut(gradient: torch.Tensor, narrow: Format) -> torch.Tensor:
            coarse = noise.coarsened(gradient, narrow)
            return torch.where(coarse.abs() > narrow.largest, coarse * math.inf, coarse)

        def rounded(gradient: torch.Tensor | None, narrow: Format) -> torch.Tensor | None:
            if gradient is None:
                return None
            return evaluation.changed(gradient, partial(cut, narrow=narrow))

        arguments, given = evaluation.arguments, list(self._call.arguments.values())
        for name, operand in self._call.arguments.items():
            if isinstance(operand, Operand) and arguments[name].requires_grad:
                if given.count(operand) > 1 and is_narrow(
                    dtype := dtype_name(operand.values.dtype)
                ):
                    arguments[name] = arguments[name].view_as(operand.values)
                    arguments[name].register_hook(partial(rounded, narrow=FLOATS[dtype]))

    def _note(self, place: str, got: torch.Tensor, style: Style, by_model: bool) -> None:
        want, spread = self._expected.results[place], self.spreads[place]
        if not want.is_floating_point():
            deviation = torch.where(got == want, 0.0, math.inf)
        else:
            got, want = got.double(), want.double()
            deviation = (got - want).abs().nan_to_num(math.inf, math.inf) / style.gain
            deviation.masked_fill_((got == want) | (got.isnan() & want.isnan()), 0)
        if by_model:  # A model may turn Inf into NaN, but cannot excuse making or losing either.
            deviation = deviation.masked_fill(got.isfinite() != want.isfinite(), 0)
        torch.maximum(spread.deviation, deviation, out=spread.deviation)
        if not style.flush:
            torch.maximum(spread.unflushed, deviation, out=spread.unflushed)

    def check_model(self) -> str:
        """A model that is not the reference's equal in float64 could excuse a bug.

        Raises HarnessError for such a one. Returns why it could not tell, or an empty string.
        """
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
            try:
                noisy = noisy or [self._run(self._model, s, gradients)[0] for s in STYLES[:3]]
            except _Broken as reason:
                return str(reason)
            own = torch.stack([(n[place] - got).abs().nan_to_num(math.inf) for n in noisy]).amax(0)
            excess = gap - own / MARGIN - want.abs().nan_to_num(0, 0) * 2.0**-24 - 2.0**-102
            if (excess > 0).any():
                at = int(excess.argmax())
                raise self._broken(
                    f"its {place} is {got.flatten()[at]:.9g} where the reference has"
                    f" {want.flatten()[at]:.9g}"
                )
        return ""

    @property
    def _model(self) -> Function:
        assert self._target.witness is not None
        return self._target.witness

    def _exact_model(self) -> Results:
        evaluation = (
            self.noiseless() if self._expected.widened else Evaluation(self._target, self._call)
        )
        try:
            results = evaluation.forward(self._model)
            results |= evaluation.backward(self._expected.dtypes)
        except ReferenceRaised as error:
            raise HarnessError(f"{error} (in the witness)") from error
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
            evaluation = self.noiseless(lambda name, x, sign=sign: x + sign * nudges[name])  # type: ignore[misc]
            try:
                self._check_shapes(evaluation.forward(self._target.reference))
                results = evaluation.backward(self._expected.dtypes)
            except (
                ReferenceRaised,
                _Broken,
            ):  # The nudge left the reference's domain, which says nothing.
                continue
            for place, budget in budgets.items():
                want = self._expected.results[place]
                if ((results.get(place, want) - want).abs() > budget).any():
                    found.add(place)
        return found


class _Broken(Exception):
    """Noise broke an assertion or changed a data-dependent shape: the case sits on an edge."""
