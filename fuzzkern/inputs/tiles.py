"""A large tensor as copies of a small one, its tile. Exported scripts embed these functions.

The copies are aligned with the end of each axis, so the last rows are the tile itself.
"""

from __future__ import annotations

import torch


def tile_views(whole: torch.Tensor, shape: tuple[int, ...]) -> list[tuple[torch.Tensor, tuple]]:
    """Views that cover `whole`, each with the part of the tile that its last axes hold.

    A view's other axes count the copies.
    """
    views: list[tuple[torch.Tensor, tuple]] = [(whole, ())]
    for axis in range(-len(shape), 0):
        period, size, split = shape[axis], whole.shape[axis], []
        for view, part in views:
            if size != period:
                if head := size % period:
                    split += [(view.narrow(axis, 0, head), (*part, slice(period - head, None)))]
                view = view.narrow(axis, head, size - head).unflatten(axis, (-1, period))
                view = view.movedim(axis - 1, 0)
            split += [(view, (*part, slice(None)))]
        views = split
    return views


def sampled_rows(period: int, size: int, device: torch.device | str) -> torch.Tensor:
    """For each row of the tile, one of its copies. Half are in the last copy, and some first."""
    rows = torch.arange(size - period, size, device=device)
    from_end = size - 1 - rows
    share = torch.where(from_end % 8 == 1, 1024, from_end * 633 % 1024 * (from_end % 2))
    return rows - rows // period * share // 1024 * period


def sampled_view(whole: torch.Tensor, shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple:
    """`whole` with these axes moved to the front, and the index of its sampled rows there."""
    rows = (sampled_rows(shape[axis], whole.shape[axis], whole.device) for axis in axes)
    box = tuple(each.view(-1, *[1] * (len(axes) - 1 - at)) for at, each in enumerate(rows))
    return whole.movedim(axes, tuple(range(len(axes)))), box


def write_tiles(
    whole: torch.Tensor, tile: torch.Tensor, sparse: tuple[int, ...] = (), rest: int = 0
) -> torch.Tensor:
    """Fills `whole` with copies. Along the `sparse` axes, all but the sampled rows hold `rest`."""
    target, source = whole.detach(), tile.detach().to(whole.device)
    if source.element_size() == 1 and source.is_floating_point():  # Few operators take float8.
        target, source = target.view(torch.uint8), source.view(torch.uint8)
    if sparse:
        shape = [(tile if axis in sparse else whole).shape[axis] for axis in range(whole.dim())]
        rows = write_tiles(source.new_empty(shape), source)
        view, box = sampled_view(target.fill_(rest), tile.shape, sparse)
        view[box] = rows.movedim(sparse, tuple(range(len(sparse))))
    elif target.numel():
        for view, part in tile_views(target, tile.shape):
            view.copy_(source[part])
    return whole
