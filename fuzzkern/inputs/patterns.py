"""Value patterns that give the same bits on every device and in every release.

An element depends only on the seed and its own indices, so shrinking a dim moves no value.
Exported scripts embed these functions: they use nothing but torch.
"""

from __future__ import annotations

import functools

import torch


@functools.cache
def random_tables(device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Nearly normal and uniform numbers from an integer hash, a prime number of each."""
    if device != "cpu":
        normal, uniform = random_tables("cpu")
        return normal.to(device), uniform.to(device)
    x = torch.arange(3 * 1048573)
    for _ in range(3):
        x = (x ^ (x >> 16)) * 0x45D9F3B + 1 & 0xFFFFFFFF
    a, b, c = (x ^ (x >> 16)).view(3, -1)
    four_uniforms = (a & 0xFFFF) + (a >> 16) + (b & 0xFFFF) + (b >> 16)
    normal = (four_uniforms.double() - 131070.5) * 2.6429e-05
    return normal, (c.double() + 0.5) * 2.0**-32


def pattern(
    kind: str, shape: tuple[int, ...], seed: int | torch.Tensor, axis: int, device: str
) -> torch.Tensor:
    """Float64 values of about unit size. `axis` counts from the last. Seeds of the shape
    (n, 1, ..., 1) give n such tensors, unless the pattern is "constant"."""
    if kind == "constant" or 0 in shape:
        return torch.ones(shape, dtype=torch.float64, device=device)
    normal, uniform = random_tables(device)
    sizes = shape[::-1] or (1,)
    axis = axis if axis < len(sizes) else 0
    place = torch.as_tensor(seed)
    for at, size in enumerate(sizes):
        index = torch.arange(size, device=device).view(-1, *[1] * at)
        if at == axis:
            along, index = index, index // 2 if kind == "cancel" else index
        place = torch.add(place, index, alpha=pow(648047, at, len(normal)))
    place = torch.remainder(place, len(normal))
    values = (uniform if kind == "uniform" else normal).take(place)
    if kind == "ramp":
        values = (along + 1).double().expand_as(values) * 2.0**-6
    elif kind == "cancel":
        values = values * (1 - 2 * (along % 2))
    elif kind == "onehot":
        draws = uniform.take(place)
        values = torch.where(draws == draws.amin(-1 - axis, keepdim=True), values, 0.0)
    elif kind == "sparse":
        values = torch.where(uniform.take(place) < 2.0**-4, values, 0.0)
    elif kind == "integers":
        values = (2 * values).round()
    elif kind == "wide":
        values = values * (1 << (uniform.take(place) * 25).long()) * 2.0**-16
    return values.reshape(values.shape[: -len(sizes)] + shape)
