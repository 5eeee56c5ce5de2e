"""Runs `torch.library.opcheck` on a recorded call. It adapts torch's private API for that.

It needs only torch, since standalone scripts carry a copy.
"""

from __future__ import annotations

from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fuzzkern.runtime.operator_calls import OperatorCall, copy_of, metadata

_allclose = torch.allclose


def opcheck(call: OperatorCall, test: str) -> None:
    """Raises what one of opcheck's tests raises. `test` is as in its `test_utils`."""
    with torch.set_grad_enabled(call.grad_enabled), mock.patch("torch.allclose", _allclose_float8):
        outcome = torch.library.opcheck(
            call.operator, call.args, call.kwargs, test_utils=test, raise_exception=False
        )[test]
        if isinstance(outcome, Exception):
            raise outcome
        tensors = filter(torch.is_tensor, tree_leaves((call.args, call.kwargs)))
        if test == "test_faketensor" and any(0 in tensor.stride() for tensor in tensors):
            # opcheck makes a broadcast argument contiguous, so repeat its comparison without that.
            args, kwargs = tree_map_only(torch.Tensor, copy_of, (call.args, call.kwargs))
            with torch._subclasses.CrossRefFakeMode():
                call.operator(*args, **kwargs)


def _allclose_float8(first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
    """opcheck looks for a changed argument with `allclose`, which torch lacks for float8."""
    if first.is_floating_point() and first.element_size() == 1:
        first, second = first.float(), second.float()
    return _allclose(first, second, *args, **kwargs)


def has_fake(operator: Any) -> bool:
    """Whether someone wrote a fake or meta implementation of the operator.

    A `triton_op` by default has its own body for one, which may launch kernels.
    """
    defined = torch._library.custom_ops._maybe_get_opdef(operator)
    if defined is None:
        return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Meta")
    body: Any = defined._init_fn
    is_triton_op = getattr(body, "__module__", "") == "torch._library.triton"
    bodies = [cell.cell_contents for cell in body.__closure__] if is_triton_op else []
    return defined._abstract_fn not in (None, *bodies)


def fake_agrees(call: OperatorCall) -> bool:
    """A quick test that runs no kernel. Raises what the fake implementation raises."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    mode.cache_enabled = False  # It would keep an entry for every shape.
    args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (call.args, call.kwargs))
    with mode, torch.no_grad():
        predicted = [*map(metadata, tree_leaves(call.operator(*args, **kwargs)))]
    # As text, since comparing a size that depends on data would raise.
    return repr(predicted) == repr(call.outputs)
