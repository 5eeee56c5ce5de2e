"""Draws one size, with a bias to those at which tiled code changes behaviour."""

import math
import random
from collections.abc import Sequence

from fuzzkern.model.shapes import Dim

_KINDS = {
    "tiny": 3,
    "any scale": 4,
    "power of two": 2,
    "beside a power": 4,
    "tile multiple": 2,
    "prime": 1,
    "related": 2,
    "bound": 1.5,
    "uniform": 1,
    "constant": 12,
}


def draw_size(dim: Dim, others: Sequence[int], constants: Sequence[int], rng: random.Random) -> int:
    if dim.allowed:
        shared = [size for size in others if size in dim.allowed]
        return rng.choice(shared if shared and rng.random() < 0.2 else dim.allowed)
    while True:
        size = _any_size(dim, others, constants, rng)
        if size in dim:
            return size


def _any_size(dim: Dim, others: Sequence[int], constants: Sequence[int], rng: random.Random) -> int:
    scaled = _log_uniform(dim.low, dim.high, rng)
    power = 2 ** rng.randint(max(dim.low.bit_length() - 1, 0), dim.high.bit_length())
    nudge = rng.choice((-1, 0, 0, 1))
    match rng.choices(list(_KINDS), list(_KINDS.values()))[0]:
        case "tiny":
            return dim.low + rng.choice((0, 0, 1, 1, 2, 3))
        case "power of two":
            return power
        case "beside a power":
            return power + rng.choice((-1, 1, 1, rng.randint(-3, 3), power // 2))
        case "tile multiple":
            tile = rng.choice((4, 8, 16, 32, 64, 128, 256))
            return max(scaled // tile, 1) * tile + nudge
        case "prime":
            return _next_prime(scaled)
        case "related" if others:
            other, factor = rng.choice(others), rng.choice((1, 1, 1, 2, 3, 4))
            return rng.choice((other * factor, other // factor)) + nudge
        case "bound":
            return rng.choice((dim.low, dim.high, dim.high - 1))
        case "uniform":
            return rng.randint(dim.low, dim.high)
        case "constant" if not constants:
            return -1  # Draw again.
        case "constant":
            return _from_constant(dim, constants, others, rng) + rng.choice((0, 0, 0, nudge))
    return scaled


def _from_constant(
    dim: Dim, constants: Sequence[int], others: Sequence[int], rng: random.Random
) -> int:
    """A size that meets a test of one of the usual forms, against a constant in the code."""
    constant, other = rng.choice(constants), rng.choice(others or [1])
    multiple = constant * _log_uniform(0, dim.high // constant, rng)
    remainder = rng.choice((rng.choice(constants), constant // 2, constant - 1, 1)) % constant
    forms = (
        (constant, 4),
        (multiple or constant, 3),
        (multiple + remainder, 3),
        (multiple + -other % constant, 1),  # (size + other) % constant == 0
        (constant // max(other, 1), 1),  # size * other against constant
        (constant * other, 0.5),
        (other + rng.choice((constant, -constant)), 1.5),
    )
    return rng.choices([size for size, _ in forms], [weight for _, weight in forms])[0]


def _log_uniform(low: int, high: int, rng: random.Random) -> int:
    return int(math.exp(rng.uniform(math.log(low + 1), math.log(high + 2)))) - 1


def _next_prime(number: int) -> int:
    while number < 2 or any(number % d == 0 for d in range(2, min(math.isqrt(number), 999) + 1)):
        number += 1
    return number
