"""An argument that holds only its tile, and the guarded buffer into which it is written."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fuzzkern.inputs.base import Operand
from fuzzkern.inputs.tiles import write_tiles
from fuzzkern.runtime.device_checks import Job
from fuzzkern.runtime.memory import Buffer, Damage


@dataclass(frozen=True, eq=False, kw_only=True)
class TiledOperand(Operand):
    """`values` has the whole shape, but no contents. The other fields are for `write_tiles`."""

    tile: torch.Tensor
    sparse: tuple[int, ...] = ()
    rest: int = 0

    def written_out(self) -> Operand:
        whole = self.tile.new_empty(self.values.shape)
        write_tiles(whole, self.tile, self.sparse, self.rest)
        return Operand(whole, self.strides, self.offset)


def placeholder(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor of this shape that takes no memory."""
    return like.detach().new_empty(()).expand(shape)


class TiledBuffer(Buffer):
    """It keeps a checksum of its contents, where a `Buffer` keeps a copy."""

    _FAR_SPAN = 2**24

    def __init__(self, name: str, operand: TiledOperand, poison: int) -> None:
        super().__init__(name, operand.values, operand.strides, poison, operand.offset, slack=True)
        self._operand = operand

    def fill(self, values: torch.Tensor) -> None:
        write_tiles(self.tensor, self._operand.tile, self._operand.sparse, self._operand.rest)
        self._written = self._checksum()

    def jobs(self) -> list[Job]:
        return []

    def damage(self) -> list[Damage]:
        outside = super().damage()
        if outside or torch.equal(self._checksum(), self._written):
            return outside
        return [Damage(self.name, True, "its checksum changed")]

    def _checksum(self) -> torch.Tensor:
        words = self._raw[self._front :]
        return words[: len(words) // 8 * 8].view(torch.int64).sum()
