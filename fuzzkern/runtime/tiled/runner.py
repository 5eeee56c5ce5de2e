"""Runs the kernel on the whole of a tiled case, and reports the run as if it were of the tile."""

from __future__ import annotations

import gc
import math
import traceback
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from fuzzkern.model.case import Case
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.failures import causes
from fuzzkern.runtime.kernel import Conditions, Run, Runner, is_plain
from fuzzkern.runtime.modes import ELEMENT_COST
from fuzzkern.runtime.tiled.call import whole_call
from fuzzkern.runtime.tiled.operand import placeholder
from fuzzkern.runtime.tiled.relations import Relations, relations_of
from fuzzkern.runtime.tiled.results import Element, Relation, worst_copies

_WORTH_COLLECTING = 2**28
_UNKNOWN_PERIOD = 61
"""For a result that the reference does not give."""


@dataclass(frozen=True, kw_only=True)
class TiledRunner(Runner):
    """`call` and `expected` are the tile's. No run holds on to a large tensor."""

    whole: Call
    relations: Relations
    odd_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The outputs whose shapes are not those in `relations`."""

    @classmethod
    def of(cls, runner: Runner, case: Case, allowance: float) -> TiledRunner:
        """Takes over from a runner of the tile. `allowance` is for each run of the reference."""
        target, tile, expected = runner.target, runner.call, runner.expected
        relations = Relations(sparse_upstream=False)
        if target.has_reference:
            relations = relations_of(target, case, tile, expected, allowance)
        whole = whole_call(target, case, tile, relations.sparse_upstream)
        for position, place in enumerate(expected.outputs):
            if (given := tile.gradients.get(position)) and place in relations.shapes:
                whole.gradient(position, relations.shapes[place], given.values.dtype)
        return cls(**vars(runner), whole=whole, relations=relations)

    def is_compared(self, place: str) -> bool:
        return place in self.relations.values and place not in self.odd_shapes

    def _run(self, conditions: Conditions, reuse: Run | None, probed: bool, profiled: bool) -> Run:
        shapes = self.relations.shapes
        results = {
            place: placeholder(want, shapes.get(place, (0, *want.shape)))
            for place, want in self.expected.results.items()
        }
        expected = replace(self.expected, results=results)
        reduce = partial(self._reduced, worst := dict[str, Element]())
        whole = replace(self, call=self.whole, expected=expected, reduce=reduce)
        run = Runner._run(whole, conditions, None, probed, profiled)
        run.worst = worst
        given = [*(x for _, x in self.whole.operands()), *self.whole.gradients.values()]
        elements = sum(operand.values.numel() for operand in given)
        run.cost += elements * ELEMENT_COST[self.call.device.partition(":")[0]] / 4
        self._drop_large_tensors(run)
        if elements + sum(map(math.prod, shapes.values())) > _WORTH_COLLECTING:
            gc.collect()  # The next run needs the memory, and the kernel may have made a cycle.
        return run

    def _reduced(
        self, worst: dict[str, Element], place: str, result: torch.Tensor, is_masked: bool
    ) -> torch.Tensor:
        want = self.expected.results.get(place)
        if want is not None and result.shape == self.relations.shapes.get(place):
            if relation := self.relations.values.get(place):
                mask = self.expected.masks.get(place)
                got, element = worst_copies(result, want.to(result.device), relation, mask)
                worst |= {place: element} if element else {}
                return got
        # With no values to expect, the largest copies still show what was left unwritten.
        shape = [min(n, _UNKNOWN_PERIOD) for n in result.shape] if want is None else want.shape
        zeros = torch.zeros(shape, dtype=torch.float64, device=result.device)
        fits = result.dim() == len(shape) and all(map(int.__le__, shape, result.shape))
        if is_masked or result.is_complex() or not (fits and zeros.numel()):
            return zeros.to(result.dtype)
        return worst_copies(result, zeros, Relation())[0]

    def _drop_large_tensors(self, run: Run) -> None:
        for place, output in run.outputs.items():
            if is_plain(output, self.call.device):
                want = self.expected.results.get(place, run.results.get(place, output))
                if output.shape != self.relations.shapes.get(place, output.shape):
                    self.odd_shapes[place] = tuple(output.shape)
                run.outputs[place] = placeholder(output, () if want is None else tuple(want.shape))
        run.returned, run.inputs, run.operator_calls, run.reduce = None, {}, [], None
        for error in causes(run.error):
            traceback.clear_frames(error.__traceback__)
