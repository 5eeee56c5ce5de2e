"""The values that a case's tensors hold, for tracing a kernel's operands back to them."""

from __future__ import annotations

import numpy as np

from fuzzkern.harness.target import Target
from fuzzkern.inputs.base import Operand
from fuzzkern.model.case import Case
from fuzzkern.model.trace import Unrunnable, is_device_trouble
from fuzzkern.runtime.call import build_call

_MOST_ELEMENTS = 2**16


def read_elements(target: Target, device: str, case: Case) -> dict[str, np.ndarray]:
    """Each tensor input as flat float64, or nothing for a case that is large or does not build."""
    if target.domain.elements(case.dims) > _MOST_ELEMENTS:
        return {}
    try:
        return {
            name: argument.values.detach().cpu().double().flatten().numpy()
            for name, argument in build_call(target, case, device).arguments.items()
            if isinstance(argument, Operand)
        }
    except Unrunnable:
        return {}
    except (RuntimeError, MemoryError) as error:
        if not is_device_trouble(error):
            raise
        return {}  # The next case meets the same trouble, and reports it.
