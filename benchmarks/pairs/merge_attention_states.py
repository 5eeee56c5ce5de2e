"""Merges attention over a prefix and over a suffix, from their outputs and log-sum-exps.

An empty part has a log-sum-exp of -inf. Two empty parts merge to zeros and -inf.

Bug: the guard for two empty parts is missing, so -inf is subtracted from -inf and both results
are NaN. Trigger: a token and head with both log-sum-exps at -inf, as a padding token has.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def kernel(Out, Lse, POut, PLse, SOut, SLse, T, H, D, BD: tl.constexpr, BUG: tl.constexpr):
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    p_lse = tl.load(PLse + head * T + token)
    s_lse = tl.load(SLse + head * T + token)
    top = tl.maximum(p_lse, s_lse)
    shift = top
    if not BUG:
        shift = tl.where(top == float("-inf"), 0.0, top)
    p, s = tl.exp(p_lse - shift), tl.exp(s_lse - shift)
    total = tl.where(p + s == 0.0, 1.0, p + s)
    tl.store(Lse + head * T + token, top + tl.log(total))
    d = tl.arange(0, BD)
    at = (token * H + head) * D + d
    p_out = tl.load(POut + at, mask=d < D, other=0.0).to(tl.float32)
    s_out = tl.load(SOut + at, mask=d < D, other=0.0).to(tl.float32)
    out = p_out * (p / total) + s_out * (s / total)
    tl.store(Out + at, out.to(Out.dtype.element_ty), mask=d < D)


def launch(prefix_out, prefix_lse, suffix_out, suffix_lse, bug):
    T, H, D = prefix_out.shape
    assert prefix_lse.shape == suffix_lse.shape == (H, T)
    assert all(t.is_contiguous() for t in (prefix_out, prefix_lse, suffix_out, suffix_lse))
    out, lse = torch.empty_like(prefix_out), torch.empty_like(prefix_lse)
    kernel[(T, H)](
        out,
        lse,
        prefix_out,
        prefix_lse,
        suffix_out,
        suffix_lse,
        T,
        H,
        D,
        BD=triton.next_power_of_2(D),
        BUG=bug,
    )
    return out, lse


def reference(prefix_out, prefix_lse, suffix_out, suffix_lse):
    both = torch.stack([prefix_lse, suffix_lse])
    p, s = both.softmax(0).nan_to_num(0.0).transpose(1, 2)[..., None]
    out = p * prefix_out.float() + s * suffix_out.float()
    return out.to(prefix_out.dtype), both.logsumexp(0)


OUT = fk.tensor("T H D", range=(-100, 100), contiguous=True)
LSE = fk.tensor("H T", "float32", range=(-200, 200), special=["-inf"], contiguous=True)
SPEC = {
    "reference": reference,
    "inputs": {"prefix_out": OUT, "prefix_lse": LSE, "suffix_out": OUT, "suffix_lse": LSE},
    "dims": {"T": (1, 32), "H": (1, 8), "D": [32, 64, 80, 96, 128]},
}


@fk.target(**SPEC)
def merge_attention_states(prefix_out, prefix_lse, suffix_out, suffix_lse):
    return launch(prefix_out, prefix_lse, suffix_out, suffix_lse, bug=False)


@fk.target(**SPEC)
def merge_attention_states_bug(prefix_out, prefix_lse, suffix_out, suffix_lse):
    return launch(prefix_out, prefix_lse, suffix_out, suffix_lse, bug=True)
