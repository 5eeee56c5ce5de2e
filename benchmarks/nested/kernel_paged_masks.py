"""Cache read that masks its lanes into ever narrower classes, and reads the last one early."""

import triton
import triton.language as tl

import fuzzkern as fk

BLOCK, PAGE = 8192, 48


def reference(cache, skip):
    return cache[skip:].clone()


@triton.jit
def read(cache_ptr, out_ptr, skip, tokens, width, PAGE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source, token, mask = cache_ptr + skip * width + at, skip + at // width, at < tokens * width
    end = skip + tokens
    vectorised = mask & (width % 12 == 0)
    split_page = vectorised & (skip % PAGE == PAGE // 4 * 3)
    last_quarter = split_page & (end % PAGE == PAGE // 4) & (token >= end - PAGE // 4)
    x = tl.load(source, mask & ~vectorised, 0.0)
    x = tl.where(vectorised, tl.load(source, vectorised & ~split_page, 0.0), x)
    x = tl.where(split_page, tl.load(source, split_page & ~last_quarter, 0.0), x)
    x = tl.where(last_quarter, tl.load(source - width, last_quarter, 0.0), x)
    tl.store(out_ptr + at, x, mask)


@fk.target(
    reference=reference,
    inputs={"cache": fk.tensor("128+T D"), "skip": fk.number(0, 128)},
    dims={"T": (1, 128), "D": (1, 96)},
)
def kernel_paged_masks(cache, skip):
    out = cache.new_empty(len(cache) - skip, cache.shape[1])
    read[(triton.cdiv(out.numel(), BLOCK),)](cache.contiguous(), out, skip, *out.shape, PAGE, BLOCK)
    return out
