"""Copy-on-write for a paged KV cache: copies blocks in place, given (source, destination) pairs.

Bug: block offsets are computed in 32 bits.
Trigger: a block that starts 2^31 or more elements into its cache, as when the cache is one
layer's view of a large pool.
"""

import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def copy_blocks_kernel(
    k_ptr, v_ptr, mapping_ptr, stride_k, stride_v, numel, BLOCK: tl.constexpr, BUG: tl.constexpr
):
    pair = tl.program_id(0)
    src = tl.load(mapping_ptr + 2 * pair)
    dst = tl.load(mapping_ptr + 2 * pair + 1)
    if not BUG:
        src = src.to(tl.int64)
        dst = dst.to(tl.int64)
    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < numel
    k = tl.load(k_ptr + src * stride_k + offs, mask=mask)
    v = tl.load(v_ptr + src * stride_v + offs, mask=mask)
    tl.store(k_ptr + dst * stride_k + offs, k, mask=mask)
    tl.store(v_ptr + dst * stride_v + offs, v, mask=mask)


def launch(k_cache, v_cache, mapping, bug):
    assert k_cache.shape == v_cache.shape
    assert k_cache[0].is_contiguous() and v_cache[0].is_contiguous()
    if len(mapping) == 0:
        return
    numel = k_cache[0].numel()
    copy_blocks_kernel[(len(mapping), triton.cdiv(numel, 1024))](
        k_cache,
        v_cache,
        mapping.contiguous(),
        k_cache.stride(0),
        v_cache.stride(0),
        numel,
        BLOCK=1024,
        BUG=bug,
    )


def reference(k_cache, v_cache, mapping):
    for src, dst in mapping.tolist():
        k_cache[dst] = k_cache[src]
        v_cache[dst] = v_cache[src]


SPEC = {
    "reference": reference,
    "inputs": {
        "k_cache": fk.tensor("P S H D", contiguous="S H D"),
        "v_cache": fk.tensor("P S H D", contiguous="S H D"),
        "mapping": fk.indices("C 2", below="P", unique=True, dtype="int32"),
    },
    "dims": {"P": (2, 32), "S": [8, 16], "H": (1, 4), "D": [32, 64, 80], "C": (0, 8)},
    "where": lambda C, P: 2 * C <= P,
    "inplace": ["k_cache", "v_cache"],
}


@fk.target(**SPEC)
def copy_cache_blocks(k_cache, v_cache, mapping):
    launch(k_cache, v_cache, mapping, False)


@fk.target(**SPEC)
def copy_cache_blocks_bug(k_cache, v_cache, mapping):
    launch(k_cache, v_cache, mapping, True)
