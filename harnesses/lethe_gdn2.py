"""lethe's native GDN-2 backward for Blackwell, written in CuTe.

lethe has no forward kernel to go with it, so here the output comes from PyTorch in float64, and
only the gradients are lethe's.
"""

from functools import partial
from typing import Any

import _cumulative
import _glr
import torch
from _members import Operator
from torch import Tensor

import fuzzkern as fk
from fuzzkern import glr

try:
    import lethe.kernels.cute.gdn2_backward as native
except ModuleNotFoundError as error:
    raise ImportError(
        "needs lethe, installed from github.com/RishiShah99/lethe and not from PyPI,"
        f" and a Blackwell GPU ({error})"
    ) from None
if not native.is_available():
    raise ImportError("needs a Blackwell GPU: lethe's kernels are for sm_100 only")

TENSORS = ("q", "k", "v", "g", "b", "w")


class Refused(Exception):
    """lethe has no kernel for this call."""


def output(
    gdn2: Operator,
    q: Tensor,
    k: Tensor,
    use_qk_l2norm: bool,
    stage_b_closed: bool,
    **others: Any,
) -> Tensor:
    if use_qk_l2norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    return gdn2(q, k, **others)[0]


class NativeBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], *tensors: Tensor) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        wide: dict[str, Any] = {name: x.double() for name, x in zip(TENSORS, tensors, strict=True)}
        return output(glr.reference.chunked, **wide, **options).to(tensors[0].dtype)

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [x.detach() for x in ctx.saved_tensors]
        with torch.enable_grad():  # lethe takes some stages' gradients with autograd.
            gradients = native.native_gdn2_backward(*tensors, do.detach(), **ctx.options)
        if gradients is None:
            raise Refused("native_gdn2_backward returned None")
        return None, *gradients[: len(TENSORS)]


@fk.target(
    reference=partial(output, glr.reference.recurrent),
    fast_reference=partial(output, glr.reference.recurrent_fused),
    witness=partial(output, _cumulative.chunked),
    inputs={
        **{name: spec for name, spec in _glr.gdn2_inputs("B", "B").items() if name in TENSORS},
        "scale": fk.choice(None, 1.0),
        "use_qk_l2norm": fk.choice(True, False),
        "stage_b_closed": fk.choice(False, True),
    },
    upstream=_glr.UPSTREAM,
    dims={"B": (1, 4), "T": list(range(64, 2049, 64)), "H": (1, 8), "K": [128], "V": [64, 128]},
    where=_glr.fits,
    nominal={"B": 1, "T": 128, "H": 1, "V": 64},
    grad=TENSORS,
    out_dtype="dtype",
    precision="float16",  # Whatever the dtype, the tensor cores are given float16.
    rejects=Refused,
    waive=_glr.WAIVE,
)
def lethe_gdn2(**inputs: Any) -> Tensor:
    """lethe's native_gdn2_backward, on Blackwell."""
    tensors = [inputs.pop(name) for name in TENSORS]
    if not any(x.requires_grad for x in tensors):
        raise Refused("a call without gradients would run none of lethe")
    return NativeBackward.apply(inputs, *tensors)
