"""vLLM's Triton kernels that quantise each group of a token's channels to float8."""

from _vllm import source
from torch import Tensor

import fuzzkern as fk

quantise = source.load(
    "vllm.model_executor.layers.quantization.utils.fp8_utils", "per_token_group_quant_fp8"
)


@fk.target(
    reference=source.load("tests.kernels.quant_utils", "native_per_token_group_quant_fp8"),
    inputs={
        "x": fk.tensor("M N*G", contiguous="N*G"),
        "group_size": fk.derived(lambda G: G),
        "column_major": fk.choice(False, True),
        "tma_aligned": fk.choice(False, True),
    },
    dims={"M": (1, 512), "N": (1, 32), "G": [64, 128, 512]},
    nominal={"M": 7, "N": 4, "G": 128},
    dtypes=["bfloat16", "float16", "float32"],
)
def vllm_per_token_group_quant(
    x: Tensor, group_size: int, column_major: bool, tma_aligned: bool
) -> tuple[Tensor, Tensor]:
    """vLLM's per_token_group_quant_fp8, with row-major and column-major scales."""
    return quantise(x, group_size, column_major_scales=column_major, tma_aligned_scales=tma_aligned)
