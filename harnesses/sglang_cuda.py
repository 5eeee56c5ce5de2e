"""SGLang's CUDA C++ kernels, which it compiles with nvcc at their first call."""

from typing import Any

import torch
import torch.nn.functional as F
from _libraries import VALUES, require, require_gpu
from _sglang import build_with_ptx
from torch import Tensor

import fuzzkern as fk

activation = require("sglang.kernels.ops.activation.activation")
argmax = require("sglang.kernels.ops.sampling.argmax_jit")
hadamard = require("sglang.kernels.ops.quantization.hadamard")
norm = require("sglang.kernels.ops.layernorm.norm")
per_token = require("sglang.kernels.ops.quantization.per_token_quant_fp8")
rope = require("sglang.kernels.ops.attention.rope")
topk = require("sglang.kernels.ops.attention.fast_topk")
require_gpu()

DENSE: dict[str, Any] = {"contiguous": True, "align": 32}
TOKENS = (1, 2**17)
ONE_DTYPE = ["bfloat16"]  # Each dtype is compiled anew.


@fk.target(
    reference=lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    inputs={"x": fk.tensor("T 32*N", range=VALUES, **DENSE)},
    dims={"T": TOKENS, "N": (1, 2048)},
    nominal={"T": 4},
    dtypes=ONE_DTYPE,
)
def sglang_cuda_silu_and_mul(x: Tensor) -> Tensor:
    """SGLang's silu_and_mul, in CUDA C++."""
    build_with_ptx()
    return activation.silu_and_mul(x)


@fk.target(
    reference=lambda logits: logits.argmax(-1).int(),
    inputs={
        "logits": fk.tensor("B 16*V", range=VALUES, special=["-inf"], contiguous="16*V", align=32)
    },
    dims={"B": (1, 2**14), "V": (1, 2**14)},
    nominal={"B": 4},
    dtypes=["float32"],
)
def sglang_cuda_argmax(logits: Tensor) -> Tensor:
    """SGLang's greedy sampling, in CUDA C++."""
    build_with_ptx()
    return argmax.argmax(logits)


def add_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    residual.copy_((x.float() + residual).to(x.dtype))
    x.copy_(F.rms_norm(residual.float(), weight.shape, weight.float(), 1e-6))


@fk.target(
    reference=add_and_norm,
    inputs={
        **dict.fromkeys(["x", "residual"], fk.tensor("T N", range=VALUES, **DENSE)),
        "weight": fk.tensor("N", range=(-100, 100), **DENSE),
    },
    dims={"T": TOKENS, "N": [2880]},
    nominal={"T": 4},
    dtypes=ONE_DTYPE,
    inplace=["x", "residual"],
)
def sglang_cuda_add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    """SGLang's fused_add_rmsnorm, in CUDA C++."""
    build_with_ptx()
    norm.fused_add_rmsnorm(x, residual, weight)


def quantise_rows(x: Tensor) -> Any:
    """A row of zeros has the scale 0, and so its codes do not matter."""
    scales = x.float().abs().amax(1, keepdim=True) / 448
    codes = torch.where(scales > 0, x / scales, 0)
    return fk.masked(codes.clamp(-448, 448).to(torch.float8_e4m3fn), scales > 0), scales


@fk.target(
    reference=quantise_rows,
    inputs={"x": fk.tensor("T 4*N", range=VALUES, **DENSE)},
    dims={"T": TOKENS, "N": (1, 4096)},
    nominal={"T": 4},
    dtypes=ONE_DTYPE,
)
def sglang_cuda_per_token_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    """SGLang's per_token_quant_fp8, in CUDA C++."""
    build_with_ptx()
    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    per_token.per_token_quant_fp8(x, codes, scales)
    return codes, scales


def rotate(q: Tensor, k: Tensor, table: Tensor, positions: Tensor) -> None:
    cos, sin = table[positions, None].chunk(2, -1)
    for x in (q, k):
        a, b = x.float().chunk(2, -1)
        x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))


@fk.target(
    reference=rotate,
    inputs={
        "q": fk.tensor("T G*H 128", range=VALUES, contiguous="G*H 128", align=32),
        "k": fk.tensor("T H 128", range=VALUES, contiguous="H 128", align=32),
        "table": fk.tensor("P 128", "float32", range=(-1, 1), **DENSE),
        "positions": fk.indices("T", below="P", contiguous=True),
    },
    dims={"T": TOKENS, "G": (1, 8), "H": (1, 8), "P": (1, 2**17)},
    nominal={"T": 4, "G": 2, "H": 2},
    dtypes=ONE_DTYPE,
    inplace=["q", "k"],
)
def sglang_cuda_rope(q: Tensor, k: Tensor, table: Tensor, positions: Tensor) -> None:
    """SGLang's apply_rope_inplace, in CUDA C++."""
    build_with_ptx()
    rope.apply_rope_inplace(q, k, table, positions, is_neox=True)


def past_end(lengths: Tensor, L: int) -> Tensor:
    return torch.arange(L, device=lengths.device) >= lengths[:, None]


def best_scores(scores: Tensor, lengths: Tensor) -> Tensor:
    live = scores.masked_fill(past_end(lengths, scores.shape[1]), -torch.inf)
    return F.pad(live, (0, 512), value=-torch.inf).topk(512).values


@fk.target(
    reference=best_scores,
    inputs={
        "scores": fk.tensor("B L", range=VALUES, dead=past_end, **DENSE),
        "lengths": fk.lengths("B", low=1, high="L"),
    },
    dims={"B": (1, 64), "L": (1, 2**17)},
    nominal={"B": 2, "L": 1024},
    dtypes=["float32"],
)
def sglang_cuda_fast_topk(scores: Tensor, lengths: Tensor) -> Tensor:
    """SGLang's fast_topk, in CUDA C++, judged by the scores that it picks."""
    build_with_ptx()
    picked = topk.fast_topk(scores, lengths, 512).long()
    values = scores.gather(1, picked.clamp(0, scores.shape[1] - 1))
    return values.masked_fill(picked < 0, -torch.inf).sort(descending=True).values


def hadamard_product(x: Tensor) -> Tensor:
    matrix, N = x.new_ones(1, 1), x.shape[1]
    while len(matrix) < N:
        matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
    return x @ matrix[:N, :N] * N**-0.5


@fk.target(
    reference=hadamard_product,
    inputs={"x": fk.tensor("T N", range=VALUES, contiguous="N", align=16)},
    dims={"T": TOKENS, "N": [128, 1000]},
    nominal={"T": 4},
    dtypes=ONE_DTYPE,
)
def sglang_cuda_hadamard(x: Tensor) -> Tensor:
    """SGLang's hadamard_transform, in CUDA C++."""
    build_with_ptx()
    return hadamard.hadamard_transform(x, x.shape[1] ** -0.5)
