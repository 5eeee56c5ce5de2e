"""vLLM's fused mixture of experts: two launches of its Triton grouped matrix product.

Between them the launcher calls three kernels of vLLM's compiled extension, which is not loaded.
Sorting the tokens by expert and the activation are done by vLLM's own PyTorch versions.
"""

from types import SimpleNamespace
from typing import Any

from _vllm import VALUES, source
from torch import Tensor

import fuzzkern as fk

_MOE = "vllm.model_executor.layers.fused_moe"
_LAYERS = "vllm.model_executor.layers.activation"
silu_and_mul = source.method(_LAYERS, "SiluAndMul", "forward_native")
sort_by_expert = source.load(
    "tests.kernels.moe.test_moe_align_block_size", "torch_moe_align_block_size"
)
adjust_N = source.method(
    f"{_MOE}.modular_kernel", "FusedMoEExpertsModular", "adjust_N_for_activation"
)


def _sort(*arguments: Any, ignore_invalid_experts: bool) -> tuple[Tensor, Tensor, Tensor]:
    return sort_by_expert(*arguments)


def _activate(_: object, output: Tensor, hidden: Tensor) -> None:
    output.copy_(silu_and_mul(hidden))


def _sum(by_expert: Tensor, output: Tensor) -> None:
    output.copy_(by_expert.float().sum(1))


def _unquantised(A: Tensor, *_: object, **__: object) -> tuple[Tensor, None]:
    return A, None


source.replace("vllm._custom_ops", moe_sum=_sum)
source.replace("vllm.model_executor.custom_op", op_registry={"silu_and_mul": lambda: silu_and_mul})
source.replace(_LAYERS, SiluAndMul=lambda: silu_and_mul)
source.replace(f"{_MOE}.activation", apply_moe_activation=_activate)
source.replace(f"{_MOE}.moe_align_block_size", moe_align_block_size=_sort)
source.replace(f"{_MOE}.utils", moe_kernel_quantize_input=_unquantised)
source.replace(
    f"{_MOE}.modular_kernel",
    FusedMoEExpertsModular=SimpleNamespace(adjust_N_for_activation=adjust_N),
)
fused_experts = source.load(f"{_MOE}.fused_moe", "fused_experts_impl")


@fk.target(
    reference=source.load("tests.kernels.utils", "torch_experts"),
    inputs={
        "a": fk.tensor("M K", range=VALUES, contiguous=True, align=16),
        "w1": fk.tensor("E 2*N K", range=VALUES, contiguous="K", align=16),
        "w2": fk.tensor("E K N", range=VALUES, contiguous="N", align=16),
        "topk_weight": fk.tensor("M R", "float32", range=(0, 1), contiguous=True, align=16),
        "topk_ids": fk.indices("M R", below="E", unique="R", dtype="int32", contiguous=True),
    },
    dims={"M": (1, 600), "K": [128, 200], "N": [48, 160], "E": (2, 16), "R": [1, 2]},
    nominal={"M": 8, "K": 128, "N": 48, "E": 4, "R": 2},
    dtypes=["bfloat16"],
    precision="dtype",
)
def vllm_fused_moe(
    a: Tensor, w1: Tensor, w2: Tensor, topk_weight: Tensor, topk_ids: Tensor
) -> Tensor:
    """vLLM's fused_experts, unquantised, with SwiGLU."""
    return fused_experts(a, w1, w2, topk_weight, topk_ids)
