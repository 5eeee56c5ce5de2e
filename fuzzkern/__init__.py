"""A coverage-guided differential fuzzer for GPU kernels. Importing it does not import torch."""

from fuzzkern.api import check, fuzz, verify
from fuzzkern.errors import HarnessError, InternalError, UsageError
from fuzzkern.spec.inputs import choice, gradient, indices, number, offsets, tensor
from fuzzkern.spec.target import Target, target

__version__ = "0.1.0"
__all__ = [
    "HarnessError",
    "InternalError",
    "Target",
    "UsageError",
    "check",
    "choice",
    "fuzz",
    "gradient",
    "indices",
    "number",
    "offsets",
    "target",
    "tensor",
    "verify",
]
