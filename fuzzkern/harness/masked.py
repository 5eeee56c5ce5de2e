"""`fk.masked`: an output of which only a part is specified."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class Masked:
    """A tensor, and a bool mask that is true at the elements to be judged."""

    __slots__ = ("mask", "tensor")

    def __init__(self, tensor: torch.Tensor, mask: torch.Tensor) -> None:
        self.tensor, self.mask = tensor, mask


def masked(tensor: torch.Tensor, mask: torch.Tensor) -> Masked:
    """For a reference to return: only the elements where `mask` is true are judged.

    The mask is a bool tensor that broadcasts to the tensor's shape.
    """
    return Masked(tensor, mask)


def unmasked(leaf: Any) -> Any:
    return leaf.tensor if isinstance(leaf, Masked) else leaf
