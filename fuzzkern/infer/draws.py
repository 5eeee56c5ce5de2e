"""Where the cases of `fk.compare` come from: by turns inside the observed contract, and outside."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace

from fuzzkern.fuzzer import mutate
from fuzzkern.fuzzer.battery import battery
from fuzzkern.fuzzer.cost_model import CostModel
from fuzzkern.fuzzer.sizes import fits
from fuzzkern.infer.contract import Contract
from fuzzkern.model.case import Case, Layout
from fuzzkern.model.executor import Effort, ExecRequest, ExecResult, When
from fuzzkern.model.shapes import Dims
from fuzzkern.runtime.reach import Reach

_FAR_COST_ON_A_GPU = 1e5
_MOST_OUTPUTS = {False: 2**19, True: 2**24}
"""Elements, on a CPU and on a GPU. One larger case would take much of a test's ten seconds."""
_OUTPUTS_SEEN = 32
_LEAST_LIMIT = 3e5
"""Estimated microseconds that any case may take, beyond ten times what the first one did."""
_REPEAT_EVERY = 8
_FIRST_REPEATS = 2
_EXTREME_SIZES_SHARE = 0.15
_AVOID_SHARE = 0.85
"""How often a kind of departure that is known to fail is undone, so that it hides no other."""


class _OutputSizes:
    """Predicts how many elements the outputs have. Small inputs may give a square of a dim."""

    def __init__(self) -> None:
        self._seen: list[tuple[Dims, int]] = []
        self._powers: dict[str, int] = {}

    def learn(self, dims: Dims, elements: int) -> None:
        if not elements or not all(dims.values()) or len(self._seen) == _OUTPUTS_SEEN:
            return
        for other, count in self._seen:
            if len(names := [name for name in dims if dims[name] != other[name]]) == 1:
                power = round(math.log(elements / count, dims[names[0]] / other[names[0]]))
                self._powers[names[0]] = max(power, self._powers.get(names[0], 0))
        self._seen.append((dims, elements))

    def at(self, dims: Dims) -> float:
        known, count = self._seen[0] if self._seen else ({}, 0)
        return count * math.prod((dims[n] / known[n]) ** p for n, p in self._powers.items())


class Draws:
    def __init__(self, contract: Contract, code: Reach, rng: random.Random, on_gpu: bool) -> None:
        self._contract, self._rng = contract, rng
        self.failing_kinds: set[str] = set()
        usual_sizes = replace(contract.wider, dims=contract.inside.dims)
        self._contexts = [
            mutate.Context(domain, rng, code.integers, code.reals)
            for domain in (contract.inside, usual_sizes, contract.wider)
        ]
        self._costs = CostModel(contract.wider, far_cost=_FAR_COST_ON_A_GPU * on_gpu)
        self._costs.takes_long_shots = False
        self._outputs, self._most_outputs = _OutputSizes(), _MOST_OUTPUTS[on_gpu]
        self._first_cost = math.inf
        self._corpus, self._features, self._count = [contract.ordinary], set[str](), 0

    def __iter__(self) -> Iterator[Case]:
        most = self._most_outputs
        for case in self._all():
            ordinary = self._outputs.at(self._contract.ordinary.dims)
            if self._outputs.at(case.dims) <= max(most, 4 * ordinary):
                yield case

    def _all(self) -> Iterator[Case]:
        sweep = [case for case in self._sweep() if fits(self._contract.inside, case.dims)]
        first = 1 + 2 * len(self._contract.inside.free_dims)
        yield from sweep[:first]
        inside = itertools.chain(sweep[first:], iter(functools.partial(self._chosen, True), None))
        ordinary = self._contract.ordinary
        fixed = list(battery(replace(self._contexts[1].domain, dtypes=(ordinary.dtype,))))
        fixed = [case for case in fixed if any(self._contract.departures(case))]
        self._rng.shuffle(fixed)
        early = [*self._transposed(), *self._other_calls(), *self._extreme_sizes()]
        fixed += reversed(early)
        while True:
            yield next(inside)
            yield self._chosen(False)
            yield from (self._steered(fixed.pop()) for _ in fixed[:1])

    def request(self, case: Case) -> ExecRequest:
        self._count += 1
        is_repeated = self._count <= _FIRST_REPEATS or self._rng.randrange(_REPEAT_EVERY) == 0
        return ExecRequest(
            case,
            effort=Effort.SEARCH,
            repeats=When.ALWAYS if is_repeated else When.NEVER,
            witnesses=When.ALWAYS if self._costs.can_afford_witnesses else When.NEVER,
            cost_limit=min(self._costs.allowance(case), _LEAST_LIMIT + 10 * self._first_cost),
        )

    def learn(self, case: Case, result: ExecResult) -> bool:
        """Returns whether the case counts: one that was stopped for its cost does not."""
        verdict = result.verdict
        is_abandoned = verdict.outcome == "invalid" and verdict.cost > 0
        if verdict.outcome == "judged" and self._first_cost == math.inf:
            self._first_cost = verdict.cost
        if verdict.cost:
            self._costs.record(case, verdict.cost, not is_abandoned, verdict.witness_cost)
        self._outputs.learn(case.dims, sum(map(math.prod, verdict.output_shapes)))
        for context in self._contexts:
            if verdict.output_shapes and all(map(all, verdict.output_shapes)):
                context.output_shapes = verdict.output_shapes
            context.config_count = max(context.config_count, verdict.config_count)
        passed = verdict.outcome == "judged" and not verdict.violations
        if passed and not result.features <= self._features:
            self._features |= result.features
            self._corpus.append(case)
        return not is_abandoned

    def _sweep(self) -> Iterator[Case]:
        """Sizes next to the example's, since a slow kernel may get no other cases."""
        ordinary, names = self._contract.ordinary, self._contract.inside.free_dims
        yield ordinary.with_dims({name: max(ordinary.dims[name] - 1, 1) for name in names})
        for resized in (lambda size: size + 1, lambda size: 1, lambda size: 2 * size + 3):
            yield from (ordinary.with_dims({n: resized(ordinary.dims[n])}) for n in names[::-1])

    def _transposed(self) -> Iterator[Case]:
        """One case with every array transposed, so that ignored strides show early."""
        case = ordinary = self._contract.ordinary
        for name in ordinary.recipes():
            layout = self._contract.wider.array(name).allowed_layout(Layout(order=(1,)))
            case = case.with_layout(name, layout)
        if case != ordinary:
            yield case

    def _other_calls(self) -> Iterator[Case]:
        ordinary, wider = self._contract.ordinary, self._contract.wider
        yield from (replace(ordinary, dtype=d) for d in wider.dtypes if d != ordinary.dtype)
        yield from (replace(ordinary, same={b: a}) for a, b in wider.shareable[:1])
        yield from (replace(ordinary, grad=(name,)) for name in wider.grad[1:][-1:])

    def _extreme_sizes(self) -> Iterator[Case]:
        """Each dim empty, and each at its largest, which a grid's axis may not hold."""
        ordinary, wider = self._contract.ordinary, self._contract.wider
        ones = ordinary.with_dims(dict.fromkeys(wider.dims, 1))
        for name, dim in wider.dims.items():
            cases = ordinary.with_dims({name: 0}), ones.with_dims({name: dim.high})
            yield from (case for case in cases if fits(wider, case.dims))

    def _chosen(self, inside: bool) -> Case:
        return self._costs.choose(self._inside if inside else self._outside, self._rng)

    def _drawn(self, context: mutate.Context) -> Case:
        parent = self._rng.choice(self._corpus)
        if self._rng.random() < 0.5 or not context.domain.admits(parent.dims):
            return mutate.fresh(context)
        return mutate.reseed(mutate.mutate(parent, context), context)

    def _inside(self) -> Case:
        context = self._contexts[0]
        case = self._contract.projected(self._drawn(context))
        return case or mutate.reseed(self._contract.ordinary, context)

    def _outside(self) -> Case:
        is_extreme = self._rng.random() < _EXTREME_SIZES_SHARE
        return self._steered(self._drawn(self._contexts[2 if is_extreme else 1]))

    def _steered(self, case: Case) -> Case:
        avoided = {kind for kind in sorted(self.failing_kinds) if self._rng.random() < _AVOID_SHARE}
        for _ in range(len(self._contract.wider.inputs) + len(avoided)):
            known = (d.undone for d in self._contract.departures(case) if d.kind in avoided)
            case = next((each for each in known if self._contract.wider.admits(each.dims)), case)
        return case
