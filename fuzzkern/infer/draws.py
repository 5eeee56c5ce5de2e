"""Where the cases of `fk.compare` come from: by turns inside the observed contract, and outside."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import replace

from fuzzkern.fuzzer import mutate
from fuzzkern.fuzzer.battery import battery
from fuzzkern.fuzzer.cost_model import CostModel
from fuzzkern.fuzzer.sizes import fits
from fuzzkern.infer.contract import Contract
from fuzzkern.model.case import Case
from fuzzkern.model.executor import Effort, ExecRequest, ExecResult, When
from fuzzkern.runtime.reach import Reach

_FAR_COST_ON_A_GPU = 1e5
_REPEAT_EVERY = 8
_FIRST_REPEATS = 2
_EXTREME_SIZES_SHARE = 0.15
_AVOID_SHARE = 0.85
"""How often a kind of departure that is known to fail is undone, so that it hides no other."""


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
        self._corpus, self._features, self._count = [contract.ordinary], set[str](), 0

    def __iter__(self) -> Iterator[Case]:
        sweep = [case for case in self._sweep() if fits(self._contract.inside, case.dims)]
        yield from sweep[:3]
        inside = itertools.chain(sweep[3:], iter(functools.partial(self._chosen, True), None))
        ordinary = self._contract.ordinary
        fixed = list(battery(replace(self._contexts[1].domain, dtypes=(ordinary.dtype,))))
        fixed = [case for case in fixed if any(self._contract.departures(case))]
        self._rng.shuffle(fixed)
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
            cost_limit=self._costs.allowance(case),
        )

    def learn(self, case: Case, result: ExecResult) -> bool:
        """Returns whether the case counts: one that was stopped for its cost does not."""
        verdict = result.verdict
        is_abandoned = verdict.outcome == "invalid" and verdict.cost > 0
        if verdict.cost:
            self._costs.record(case, verdict.cost, not is_abandoned, verdict.witness_cost)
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
