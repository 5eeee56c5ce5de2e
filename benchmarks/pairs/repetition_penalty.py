"""Applies a repetition penalty, in place, to the logits of the tokens in each row's history.

A positive logit is divided by the row's penalty, and a negative one is multiplied by it.

Bug: the penalty is applied once for each occurrence of a token, not once for the token.
Trigger: a history that holds a token twice, with a penalty other than 1.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def kernel(
    Logits,
    Tokens,
    Lens,
    Penalty,
    stride,
    token_stride,
    V,
    BV: tl.constexpr,
    BL: tl.constexpr,
    BUG: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    vocab = tl.program_id(1) * BV + tl.arange(0, BV)
    length = tl.load(Lens + row)
    counts = tl.zeros([BV], tl.int32)
    for start in range(0, length, BL):
        at = start + tl.arange(0, BL)
        tokens = tl.load(Tokens + row * token_stride + at, mask=at < length, other=-1)
        counts += tl.sum((vocab[:, None] == tokens[None, :]).to(tl.int32), 1)
    penalty = tl.load(Penalty + row)
    if BUG:
        penalty = tl.exp(counts.to(tl.float32) * tl.log(penalty))
    seen = (vocab < V) & (counts > 0)
    x = tl.load(Logits + row * stride + vocab, mask=seen, other=0.0).to(tl.float32)
    x = tl.where(x > 0, x / penalty, x * penalty)
    tl.store(Logits + row * stride + vocab, x.to(Logits.dtype.element_ty), mask=seen)


def launch(logits, tokens, lens, penalty, bug):
    B, V = logits.shape
    assert logits.stride(1) == 1 and tokens.stride(1) == 1
    assert lens.is_contiguous() and penalty.is_contiguous() and penalty.dtype == torch.float32
    kernel[(B, triton.cdiv(V, 512))](
        logits, tokens, lens, penalty, logits.stride(0), tokens.stride(0), V, BV=512, BL=16, BUG=bug
    )
    return logits


def reference(logits, tokens, lens, penalty):
    for row, length in enumerate(lens.tolist()):
        seen = tokens[row, :length].unique()
        x = logits[row, seen].float()
        logits[row, seen] = torch.where(x > 0, x / penalty[row], x * penalty[row]).to(logits.dtype)
    return logits


SPEC = {
    "reference": reference,
    "inputs": {
        "logits": fk.tensor("B V", range=(-100, 100), special=["-inf"], contiguous="V"),
        "tokens": fk.indices("B L", below="V", contiguous="L"),
        "lens": fk.lengths("B", high="L"),
        "penalty": fk.tensor("B", "float32", range=(1, 2), contiguous=True),
    },
    "dims": {"B": (1, 8), "V": (1, 4096), "L": (1, 64)},
    "inplace": ["logits"],
}


@fk.target(**SPEC)
def repetition_penalty(logits, tokens, lens, penalty):
    return launch(logits, tokens, lens, penalty, bug=False)


@fk.target(**SPEC)
def repetition_penalty_bug(logits, tokens, lens, penalty):
    return launch(logits, tokens, lens, penalty, bug=True)
