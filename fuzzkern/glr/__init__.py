"""Chunked GDN-2 in Triton, forward and backward. `reference` holds the PyTorch versions."""

from fuzzkern.glr import reference
from fuzzkern.glr.autograd import gdn2

__all__ = ["gdn2", "reference"]
