"""Gated linear recurrences in Triton, forward and backward.

`reference` holds GDN-2 in PyTorch, and `textbook` the other members.
"""

from fuzzkern.glr import reference, textbook
from fuzzkern.glr.autograd import gdn2
from fuzzkern.glr.lru import rg_lru
from fuzzkern.glr.members import gated_delta, gla, kda, linear_attention, ssd

__all__ = [
    "gated_delta",
    "gdn2",
    "gla",
    "kda",
    "linear_attention",
    "reference",
    "rg_lru",
    "ssd",
    "textbook",
]
