"""The minimiser. It takes a predicate, and knows nothing of workers or gates."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from fuzzkern.fuzzer import simplify
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case

StillFails = Callable[[Case, bool], bool]
"""Takes a case, and whether its symptom has to be the very same. True if it still fails."""
_RESEEDS = 3
"""An error can hide behind one unlucky value, such as a dropped element that is nearly zero."""


class Shrinker:
    def __init__(self, domain: Domain, case: Case, still_fails: StillFails, by_luck: bool) -> None:
        """`by_luck`: whether the failure might depend on the values that the seed gives."""
        self.case = case
        self._domain, self._still_fails = domain, still_fails
        self._seeds = range(1, 1 + _RESEEDS * by_luck)
        self._tried = {case.dumps()}

    def ablate(self) -> None:
        """Removes each aspect that the failure does not need, and keeps the shape."""
        self._exhaust(simplify.REMOVALS, same_symptom=False)

    def run(self) -> None:
        """Shrinks `case` until no step makes it simpler."""
        before = None
        while self.case != before:
            before = self.case
            self.ablate()
            self._shrink_dims()
            self._exhaust(simplify.REDUCTIONS, same_symptom=True)
            if self.case == before:
                self._try_other_seeds()

    def make_readable(self) -> None:
        self._exhaust([simplify.readable], same_symptom=True)

    def _attempt(self, case: Case, same_symptom: bool = True) -> bool:
        if (key := case.dumps()) in self._tried or not self._domain.admits(case.dims, case.scalars):
            return False
        self._tried.add(key)
        if accepted := self._still_fails(case, same_symptom):
            self.case = case
        return accepted

    def _exhaust(self, passes: Iterable[simplify.Pass], same_symptom: bool) -> None:
        for offer in passes:
            while any(self._attempt(c, same_symptom) for c in offer(self.case, self._domain)):
                pass

    def _shrink_dims(self) -> None:
        free, dims = self._domain.free_dims, self._domain.dims
        self._attempt(self.case.with_dims({name: dims[name].nearest(1) for name in self._above(1)}))
        for name in sorted(free, key=lambda name: -self.case.dims[name]):
            while any(self._resize({name: size}) for size in self._likely_sizes(name)):
                pass
            self._bisect(name)
        while any(self._resize(changes) for changes in self._joint_steps()):
            pass
        while any(self._attempt(case) for case in self._steps_with_scalars()):
            pass

    def _steps_with_scalars(self) -> Iterator[Case]:
        """Lowers a dim together with a number that `where` may tie to it, as in `k <= N`."""
        case, domain = self.case, self._domain
        for name, dim in itertools.product(domain.where_scalars, self._above(1)):
            spec, size, number = domain.scalars[name], case.dims[dim], case.scalars[name]
            if dim in domain.where_names and type(number) is int and number > 1:
                least = min(size, number)
                for smaller, less in (
                    (size // least, number // least),
                    (size // 2, number // 2),
                    (size - least // 2, number - least // 2),
                    (size - 1, number - 1),
                ):
                    if spec.allows(less):
                        yield case.with_dims({dim: smaller}).with_recipe(name, less)

    def _above(self, size: int) -> list[str]:
        return [name for name in self._domain.free_dims if self.case.dims[name] > size]

    def _resize(self, changes: dict[str, int]) -> bool:
        return self._attempt(self.case.with_dims(changes))

    def _likely_sizes(self, name: str) -> list[int]:
        """Smaller sizes that are likely to fail too, smallest first."""
        dim, size = self._domain.dims[name], self.case.dims[name]
        if dim.allowed:
            smaller = [allowed for allowed in dim.allowed if allowed < size]
            return smaller[:12] + smaller[12:][-4:]
        powers = [2**k for k in range(size.bit_length())]
        sizes = {dim.low, dim.low + 1, dim.low + 2, size // 2, size // 3}
        sizes |= {power + extra for power in powers for extra in (0, 1)}
        sizes |= {size % power for power in powers[3:]} | {size - power for power in powers[-1:]}
        return sorted(smaller for smaller in sizes if dim.low <= smaller < size)

    def _bisect(self, name: str) -> None:
        """Finds a threshold. Later rounds keep the size's remainder, as `n % 8 == 3` needs."""
        low = self._domain.dims[name].low
        for stride in (1, 2, 8, 64, 3, 5, 7):
            steps = 1
            while self.case.dims[name] - steps * stride >= low:
                if self._resize({name: self.case.dims[name] - steps * stride}):
                    steps *= 2
                elif steps == 1:
                    break
                else:
                    steps //= 2
                while steps > 1 and self.case.dims[name] - steps * stride < low:
                    steps //= 2

    def _joint_steps(self) -> Iterator[dict[str, int]]:
        """For dims that `where` or the bug ties together."""
        now = self.case.dims
        for first, second in itertools.combinations(self._above(1), 2):
            a, b = now[first], now[second]
            least = min(a, b)
            yield {first: a // least, second: b // least}
            yield {first: a // 2, second: b // 2}
            yield {first: a - least // 2, second: b - least // 2}
            yield {first: a - 1, second: b - 1}
            if max(a, b) % least == 0:
                yield {first: a - a // least, second: b - b // least}
            if now[second] > 1 and a * b in self._domain.dims[second]:
                yield {first: 1, second: a * b}  # A limit on a product ends in one place.

    def _try_other_seeds(self) -> None:
        nominal = nominal_case(self._domain)
        plain = replace(self.case, tensors=nominal.tensors, upstream=nominal.upstream)
        smaller = [self.case.with_dims({n: self.case.dims[n] - 1}) for n in self._above(1)]
        for seed in self._seeds:
            if plain != self.case and self._attempt(replace(plain, seed=seed), same_symptom=False):
                return
            if any(self._attempt(replace(case, seed=seed)) for case in smaller):
                return
