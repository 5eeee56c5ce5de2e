"""Linear resampling of (batch, channels, length) to a given length, as F.interpolate does it.

Bug: the source coordinate is rounded to the input's dtype before it is split into an index and
a weight.
Trigger: float16 or bfloat16 with coordinates that the dtype cannot hold, as in long rows.
"""

import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def upsample_kernel(
    x_ptr, y_ptr, L, OUT, scale, ALIGN_CORNERS: tl.constexpr, BLOCK: tl.constexpr, BUG: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < OUT
    dst = offs.to(tl.float32)
    src = dst * scale if ALIGN_CORNERS else tl.maximum((dst + 0.5) * scale - 0.5, 0.0)
    if BUG:
        src = src.to(x_ptr.dtype.element_ty).to(tl.float32)
    left = tl.minimum(src.to(tl.int32), L - 1)
    right = tl.minimum(left + 1, L - 1)
    weight = tl.minimum(src - left.to(tl.float32), 1.0)
    a = tl.load(x_ptr + row * L + left, mask=mask, other=0.0).to(tl.float32)
    b = tl.load(x_ptr + row * L + right, mask=mask, other=0.0).to(tl.float32)
    tl.store(y_ptr + row * OUT + offs, (1.0 - weight) * a + weight * b, mask=mask)


def launch(x, size, align_corners, bug):
    assert x.ndim == 3 and size > 0
    x = x.contiguous()
    B, C, L = x.shape
    scale = L / size
    if align_corners:
        scale = (L - 1) / (size - 1) if size > 1 else 0.0
    y = x.new_empty(B, C, size)
    upsample_kernel[(B * C, triton.cdiv(size, 512))](
        x, y, L, size, scale, ALIGN_CORNERS=align_corners, BLOCK=512, BUG=bug
    )
    return y


def reference(x, size, align_corners):
    y = F.interpolate(x.float(), size=size, mode="linear", align_corners=align_corners)
    return y.to(x.dtype)


SPEC = {
    "reference": reference,
    "inputs": {
        "x": fk.tensor("B C L", range=(-100, 100)),
        "size": fk.number(1, 1024),
        "align_corners": fk.choice(False, True),
    },
    "dims": {"B": (1, 4), "C": (1, 8), "L": (1, 512)},
}


@fk.target(**SPEC)
def upsample_linear1d(x, size, align_corners):
    return launch(x, size, align_corners, False)


@fk.target(**SPEC)
def upsample_linear1d_bug(x, size, align_corners):
    return launch(x, size, align_corners, True)
