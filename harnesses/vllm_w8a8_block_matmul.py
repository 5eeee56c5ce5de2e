"""vLLM's float8 matrix product, with a scale for each group of A and each block of B."""

import torch
from _vllm import source
from torch import Tensor

import fuzzkern as fk

block_scaled_mm = source.load(
    "vllm.model_executor.layers.quantization.utils.fp8_utils", "w8a8_triton_block_scaled_mm"
)


@fk.target(
    reference=source.load("tests.kernels.quant_utils", "native_w8a8_block_matmul"),
    inputs={
        "A": fk.quantised("M K", "float8_e4m3fn", block=128, contiguous=True),
        "B": fk.quantised("N K", "float8_e4m3fn", block=(128, 128), contiguous=True),
        "As": fk.scales("A", contiguous=True),
        "Bs": fk.scales("B", contiguous=True),
        "block_size": fk.derived(lambda: [128, 128]),
        "output_dtype": fk.derived(lambda: torch.bfloat16),
    },
    dims={"M": (1, 512), "N": (1, 1024), "K": (1, 2048)},
    nominal={"M": 16, "N": 192, "K": 256},
    dtypes=["bfloat16"],
)
def vllm_w8a8_block_matmul(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: list[int], output_dtype: torch.dtype
) -> Tensor:
    """vLLM's w8a8_triton_block_scaled_mm."""
    return block_scaled_mm(A, B, As, Bs, block_size, output_dtype)
