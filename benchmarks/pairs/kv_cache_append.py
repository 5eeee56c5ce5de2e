"""Write new keys and values to their slots in a paged cache. A slot of -1 marks a padding token.

Bug: values are read with the keys' token stride.
Trigger: several tokens and different token strides, as when the values are still a slice of a
fused QKV tensor and the keys are a fresh one.
"""

import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def append_kernel(
    K,
    V,
    KCache,
    VCache,
    Slots,
    stride_k,
    stride_v,
    stride_page,
    stride_slot,
    width,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(Slots + token).to(tl.int64)
    if slot < 0:
        return
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < width
    k = tl.load(K + token * stride_k + cols, mask=mask)
    if BUG:
        v = tl.load(V + token * stride_k + cols, mask=mask)
    else:
        v = tl.load(V + token * stride_v + cols, mask=mask)
    target = (slot // PAGE) * stride_page + (slot % PAGE) * stride_slot + cols
    tl.store(KCache + target, k, mask=mask)
    tl.store(VCache + target, v, mask=mask)


def launch(key, value, k_cache, v_cache, slots, bug):
    T, H, D = key.shape
    assert value.shape == key.shape and slots.shape == (T,)
    assert key[0].is_contiguous() and value[0].is_contiguous()
    assert k_cache.is_contiguous() and v_cache.is_contiguous()
    assert k_cache.dtype == key.dtype and v_cache.dtype == value.dtype
    block = min(512, triton.next_power_of_2(H * D))
    append_kernel[(T, triton.cdiv(H * D, block))](
        key,
        value,
        k_cache,
        v_cache,
        slots,
        key.stride(0),
        value.stride(0),
        k_cache.stride(0),
        k_cache.stride(1),
        H * D,
        PAGE=k_cache.shape[1],
        BLOCK=block,
        BUG=bug,
    )


def reference(key, value, k_cache, v_cache, slots):
    live = slots >= 0
    size = k_cache.shape[1]
    pages, offsets = slots[live] // size, slots[live] % size
    k_cache[pages, offsets] = key[live]
    v_cache[pages, offsets] = value[live]


CONTRACT = {
    "reference": reference,
    "inputs": {
        "key": fk.tensor("T H D", contiguous="H D"),
        "value": fk.tensor("T H D", contiguous="H D"),
        "k_cache": fk.tensor("P S H D", contiguous=True),
        "v_cache": fk.tensor("P S H D", contiguous=True),
        "slots": fk.indices("T", below="P*S", unique=True, also=[-1], contiguous=True),
    },
    "dims": {"T": (1, 48), "H": (1, 8), "D": [32, 64, 80, 128], "P": (1, 16), "S": [8, 16, 32]},
    "inplace": ["k_cache", "v_cache"],
}


@fk.target(**CONTRACT)
def kv_cache_append(key, value, k_cache, v_cache, slots):
    return launch(key, value, k_cache, v_cache, slots, bug=False)


@fk.target(**CONTRACT)
def kv_cache_append_bug(key, value, k_cache, v_cache, slots):
    return launch(key, value, k_cache, v_cache, slots, bug=True)
