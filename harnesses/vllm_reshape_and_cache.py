"""vLLM's Triton kernel that writes new keys and values into their slots of a paged cache.

The contract is that of vLLM's Triton attention back end: keys and values are slices of one
projection, the two caches are halves of one buffer, and a padding token has the slot -1.
"""

from _vllm import source
from torch import Tensor

import fuzzkern as fk

reshape_and_cache = source.load(
    "vllm.v1.attention.ops.triton_reshape_and_cache_flash", "triton_reshape_and_cache_flash"
)
# The reference is a loop inside test_reshape_and_cache_flash.
copy_tokens = source.lines(
    "tests.kernels.attention.test_cache",
    471,
    483,
    "key, value, cloned_key_cache, cloned_value_cache, slot_mapping,"
    " num_tokens, block_size, kv_cache_layout",
)


def reference(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    real = slot_mapping >= 0  # The test has no padding tokens.
    key, value, slots = key[real], value[real], slot_mapping[real]
    copy_tokens(key, value, key_cache, value_cache, slots, len(slots), key_cache.shape[1], "NHD")


@fk.target(
    reference=reference,
    inputs={
        "key": fk.tensor("T H D", contiguous="H D", align=16),
        "value": fk.tensor("T H D", contiguous="H D", align=16),
        "key_cache": fk.tensor("P S H D", contiguous="D", align=16),
        "value_cache": fk.tensor("P S H D", strides_of="key_cache", align=16),
        "slot_mapping": fk.indices("T", below="P*S", also=[-1], unique=True, contiguous=True),
    },
    dims={"T": (1, 128), "H": [1, 3, 8], "D": [64, 80, 512], "P": (1, 64), "S": [16, 48]},
    nominal={"T": 8, "H": 3, "D": 80, "P": 4, "S": 16},
    where=lambda T, P, S: T <= P * S,
    inplace=["key_cache", "value_cache"],
)
def vllm_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    """vLLM's triton_reshape_and_cache_flash, with a cache of the working dtype."""
    scale = key.new_ones(()).float()
    reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, "auto", scale, scale)
