"""The adapter for Triton's private API, for Triton 3.6 to 3.9. See docs/triton.md.

Importing this package does not import Triton, so `TRITON_INTERPRET` can still be set afterwards.
"""

from fuzzkern.backends.triton.current import flush, tracing
from fuzzkern.backends.triton.errors import explain
from fuzzkern.backends.triton.hooks import install, self_test
from fuzzkern.backends.triton.sites import possible_features
from fuzzkern.backends.triton.wrappers import config_constants, kernel_function

__all__ = [
    "config_constants",
    "explain",
    "flush",
    "install",
    "kernel_function",
    "possible_features",
    "self_test",
    "tracing",
]
