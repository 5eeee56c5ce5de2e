"""Learns which shapes a failure needs, by running it at other sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from fuzzkern.harness.domain import Domain
from fuzzkern.model.rules import Condition, ShapeRule
from fuzzkern.model.shapes import Dim, Dims

FailsAt = Callable[[Dims], bool | None]
"""True if it fails, False if it clearly passes, and None if those dims say nothing."""
_MODULI = (*(2**k for k in range(1, 17)), 3, 5, 6, 7, 9, 10, 12)


def learn_rule(domain: Domain, smallest: Dims, fails_at: FailsAt) -> ShapeRule | None:
    """None if no rule of one condition for each dim fits what the probes show."""
    conditions, passing = {}, []
    for name in domain.free_dims:
        dim, size = domain.dims[name], smallest[name]

        def probe(value: int, name: str = name) -> bool | None:
            return fails_at({**smallest, name: value})

        seen = {value: probe(value) for value in _quick_probes(dim, size)}
        if False in seen.values():
            seen |= {value: probe(value) for value in _fine_probes(dim, size)}
        known = {value: fails for value, fails in sorted(seen.items()) if fails is not None}
        if (condition := _fit(dim, size, known, probe)) is None:
            return None
        if condition != Condition():
            conditions[name] = condition
            below = [value for value in (size - 1, size // 2 + 1) if value in dim and value < size]
            above = [value for value, fails in known.items() if not fails]
            passing += [(name, value) for value in (*below, *above[:1], *above[-1:])]
    rule = ShapeRule(conditions)
    # A bug in M * N, or in M != N, looks like one in N alone until M moves.
    for name, value in passing:
        for others in _other_shapes(domain, smallest):
            if fails_at({**others, name: value}):
                return None
    return None if rule.holds(domain.nominal) and fails_at(domain.nominal) is False else rule


def _quick_probes(dim: Dim, size: int) -> list[int]:
    power = 2 ** size.bit_length()
    return _above(dim, size, {size + 1, size + 2, power, max(2 * power, 64), 3 * power + 1, 1024})


def _fine_probes(dim: Dim, size: int) -> list[int]:
    powers = [2**k for k in range(1, max(size.bit_length() + 3, 13))]
    values = {size + extra for extra in (3, 5, 6, 7, 9, 10, 12)}
    values |= {near for p in powers for near in (p - 1, p, p + 1, 3 * p, size + p)}
    return _above(dim, size, values)


def _above(dim: Dim, size: int, values: set[int]) -> list[int]:
    return sorted(value for value in map(dim.nearest, values) if value > size)


def _fit(
    dim: Dim, size: int, known: Mapping[int, bool], probe: Callable[[int], bool | None]
) -> Condition | None:
    low = size if size > max(dim.low, 1) else None
    failing = [value for value, fails in known.items() if fails]
    passing = [value for value, fails in known.items() if not fails]
    options = [Condition(low), *(Condition(low, modulus=m) for m in _MODULI)]
    options += [Condition(low, modulus=m, no_power=True) for m in (None, *_MODULI)]
    periods = (m for m in _MODULI if size + m in failing and size + m < max(passing, default=0))
    options += [Condition(low, modulus=m, remainder=size % m) for m in periods]
    options += [Condition(low or size, high=passing[0] - 1)] if passing else []
    sound = (o for o in options if o.holds(size) and not any(map(o.holds, passing)))
    best = max(sound, key=lambda option: sum(map(option.holds, failing)))
    # Failures that the condition leaves out are allowed only as the threshold of another bug.
    left_out = [value for value in failing if not best.holds(value)]
    if left_out and passing[-1] > left_out[0]:
        return None
    if best.high is None:
        return best
    last, first_passing = max([size, *filter(best.holds, failing)]), passing[0]
    while first_passing - last > 1:
        middle = (last + first_passing) // 2
        last, first_passing = (last, middle) if probe(middle) is False else (middle, first_passing)
    return Condition(low if last > size else size, high=last)


def _other_shapes(domain: Domain, smallest: Dims) -> Iterator[Dims]:
    yield {name: dim.nearest(smallest[name] + 1) for name, dim in domain.dims.items()}
    yield {name: dim.nearest(max(smallest[name], 5)) for name, dim in domain.dims.items()}
    yield {name: max(size, smallest[name]) for name, size in domain.nominal.items()}
