"""Undoes what a harness or a test has done to autograd, as far as judging needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def allowing_gradients(wanted: bool) -> Iterator[None]:
    """Leaves inference mode, and turns autograd on if gradients are `wanted`.

    Otherwise it stays as it is, since inference code may rely on its being off.
    """
    enabled = wanted or torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield
