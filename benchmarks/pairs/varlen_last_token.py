"""Last-token pooling over packed sequences. An empty sequence gives a row of zeros.

Bug: the guard for empty sequences tests end > 0 instead of end > start.
Trigger: an empty sequence after a non-empty one, which gets that sequence's last token.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def last_token_kernel(x_ptr, cu_ptr, out_ptr, stride_x, H, BLOCK: tl.constexpr, BUG: tl.constexpr):
    seq = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(cu_ptr + seq)
    end = tl.load(cu_ptr + seq + 1)
    present = end > 0 if BUG else end > start
    last = (end - 1).to(tl.int64)
    x = tl.load(x_ptr + last * stride_x + cols, mask=cols < tl.where(present, H, 0), other=0.0)
    tl.store(out_ptr + seq * H + cols, x, mask=cols < H)


def launch(hidden, cu_seqlens, bug):
    assert hidden.stride(1) == 1
    assert cu_seqlens.dtype == torch.int32 and cu_seqlens.is_contiguous()
    B, H = len(cu_seqlens) - 1, hidden.shape[1]
    out = hidden.new_empty(B, H)
    last_token_kernel[(B, triton.cdiv(H, 512))](
        hidden, cu_seqlens, out, hidden.stride(0), H, BLOCK=512, BUG=bug
    )
    return out


def reference(hidden, cu_seqlens):
    sequences = hidden.split(cu_seqlens.diff().tolist())
    return torch.stack([s[-1] if len(s) else hidden.new_zeros(hidden.shape[1]) for s in sequences])


SPEC = {
    "reference": reference,
    "inputs": {
        "hidden": fk.tensor("T H", contiguous="H"),
        "cu_seqlens": fk.offsets("T", segments="B"),
    },
    "dims": {"T": (1, 256), "B": (1, 16), "H": (1, 1024)},
}


@fk.target(**SPEC)
def varlen_last_token(hidden, cu_seqlens):
    return launch(hidden, cu_seqlens, False)


@fk.target(**SPEC)
def varlen_last_token_bug(hidden, cu_seqlens):
    return launch(hidden, cu_seqlens, True)
