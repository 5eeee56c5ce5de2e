"""Liger-Kernel's newer norms and layers, forward and backward."""

from typing import Any

import torch
import torch.nn.functional as F
from _libraries import HALVES, TF32, VALUES, require
from _liger import TOKENS, WIDTH
from torch import Tensor

import fuzzkern as fk

liger = require("liger_kernel.transformers.functional")
ops = require("liger_kernel.ops")

ROW, ROWS = fk.tensor("N", range=VALUES), fk.tensor("B T N", range=VALUES)
SIZES: dict[str, Any] = {
    "dims": {"B": (1, 64), "T": TOKENS, "N": WIDTH},
    "nominal": {"B": 2, "T": 2},
}
SCORES = (-100, 100)


def normed(x: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


@fk.target(
    reference=lambda x, residual, weight, offset: (
        normed(x + residual) * (offset + weight),
        x + residual,
    ),
    inputs={
        **{"x": ROWS, "residual": ROWS, "weight": ROW, "offset": fk.choice(0.0, 1.0)},
        "casting_mode": fk.choice("llama", "gemma"),
    },
    **SIZES,
    grad=["x", "residual", "weight"],
    precision="dtype",
    inplace=["upstream"],
)
def liger_fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, offset: float, casting_mode: str
) -> Any:
    """Liger-Kernel's residual addition fused with RMSNorm."""
    return liger.liger_fused_add_rms_norm(x, residual, weight, 1e-6, offset, casting_mode)


def modulated(x: Tensor, weight: Tensor | None, scale: Tensor, shift: Tensor | None) -> Tensor:
    y = normed(x) * (1 if weight is None else weight) * (1 + scale[:, None])
    return y if shift is None else y + shift[:, None]


@fk.target(
    reference=modulated,
    inputs={
        "x": ROWS,
        "weight": fk.tensor("N", range=(-100, 100), optional=True),
        "scale": fk.tensor("B N", range=(-100, 100)),
        "shift": fk.tensor("B N", range=VALUES, optional=True),
    },
    **SIZES,
    grad=["x", "weight", "scale", "shift"],
    precision="dtype",
    inplace=["upstream"],
)
def liger_modulated_rms_norm(
    x: Tensor, weight: Tensor | None, scale: Tensor, shift: Tensor | None
) -> Tensor:
    """Liger-Kernel's RMSNorm with a scale and a shift for each sequence."""
    return liger.liger_modulated_rms_norm(x, weight, scale, shift)


@fk.target(
    reference=lambda x, w, bias: (
        w[0] * normed(x**3) + w[1] * normed(x**2) + w[2] * normed(x) + bias
    ),
    inputs={
        "x": fk.tensor("B T N", range=(-1e3, 1e3)),
        "w": fk.tensor("3", range=(-100, 100)),
        "bias": fk.tensor("", range=(-100, 100)),
    },
    **SIZES,
    grad=["x", "w", "bias"],
    inplace=["upstream"],
)
def liger_poly_norm(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    """Liger-Kernel's PolyNorm."""
    return liger.liger_poly_norm(x, w, bias)


@fk.target(
    reference=lambda x, alpha, gamma, beta: gamma * (alpha * x).tanh() + beta,
    inputs={"x": ROWS, "alpha": fk.tensor("1", range=(-10, 10)), "gamma": ROW, "beta": ROW},
    **SIZES,
    grad=["x", "alpha", "gamma", "beta"],
)
def liger_dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    """Liger-Kernel's dynamic tanh."""
    return liger.liger_dyt(x, alpha, gamma, beta)


def sparsemax(x: Tensor, dim: int) -> Tensor:
    x = x.movedim(dim, -1)
    ordered = x.sort(descending=True).values
    thresholds = (ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)
    support = (ordered > thresholds).sum(-1, keepdim=True)
    if not support.all():  # On a GPU, gathering at -1 would fault the device.
        raise ValueError("a row that is all -inf has no sparsemax")
    return (x - thresholds.gather(-1, support - 1)).relu().movedim(-1, dim)


@fk.target(
    reference=sparsemax,
    inputs={"x": fk.tensor("B T N", range=SCORES, special=["-inf"]), "dim": fk.choice(-1, 1)},
    dims={"B": (1, 64), "T": WIDTH, "N": WIDTH},
    nominal={"B": 2, "T": 2},
    grad=["x"],
)
def liger_sparsemax(x: Tensor, dim: int) -> Tensor:
    """Liger-Kernel's sparsemax."""
    return liger.liger_sparsemax(x, dim)


@fk.target(
    reference=lambda blocks, query, weight: (
        blocks * (normed(blocks) * weight * query).sum(-1, keepdim=True).softmax(0)
    ).sum(0),
    inputs={
        "blocks": fk.tensor("L B T N", range=VALUES),
        **dict.fromkeys(["query", "weight"], fk.tensor("N", range=(-4, 4))),
    },
    dims={"L": (1, 64), "B": (1, 8), "T": TOKENS, "N": (1, 2**14)},
    nominal={"L": 3, "B": 1, "T": 2},
    grad=["blocks", "query", "weight"],
)
def liger_attn_res(blocks: Tensor, query: Tensor, weight: Tensor) -> Tensor:
    """Liger-Kernel's attention over the outputs of earlier blocks."""
    return liger.liger_attn_res(blocks, query, weight)


@fk.target(
    reference=lambda x, f, pre, post, mix: (
        torch.einsum("btoi,btin->bton", mix, x.float()) + post[..., None] * f[:, :, None],
        (pre[..., None] * x).sum(2),
    ),
    inputs={
        **{"x": fk.tensor("B T S N", range=VALUES), "f": ROWS},
        **dict.fromkeys(["pre", "post"], fk.tensor("B T S", "float32", range=(0, 2))),
        "mix": fk.tensor("B T S S", "float32", range=(0, 1)),
    },
    dims={"B": (1, 8), "T": TOKENS, "S": (2, 16), "N": WIDTH},
    nominal={"B": 1, "T": 4, "S": 4},
    grad=["x", "f", "pre", "post", "mix"],
    dtypes=HALVES,
    out_dtype="dtype",
)
def liger_mhc_apply(x: Tensor, f: Tensor, pre: Tensor, post: Tensor, mix: Tensor) -> Any:
    """Liger-Kernel's mixing of residual streams, for hyper-connections."""
    return liger.liger_mhc_apply(x, f, pre, post, mix, return_x_in=True)


def neighbourhood(q: Tensor, k: Tensor, v: Tensor, size: int, dilation: int) -> Tensor:
    token = torch.arange(q.shape[2], device=q.device)
    gap = (token[:, None] - token).abs()
    visible = (gap <= size // 2 * dilation) & (gap % dilation == 0)
    return F.scaled_dot_product_attention(q, k, v, visible)


@fk.target(
    reference=neighbourhood,
    inputs={
        **dict.fromkeys("qkv", fk.tensor("B H T D", range=SCORES)),
        "size": fk.choice(7, 1, 33),
        "dilation": fk.choice(1, 2, 3),
    },
    dims={"B": (1, 4), "H": (1, 8), "T": (1, 1024), "D": [16, 40, 64, 128]},
    nominal={"B": 1, "H": 1},
    grad=["q", "k", "v"],
    precision=TF32,
)
def liger_neighborhood_attention(
    q: Tensor, k: Tensor, v: Tensor, size: int, dilation: int
) -> Tensor:
    """Liger-Kernel's fused neighbourhood attention."""
    return liger.liger_fused_neighborhood_attention(q, k, v, size, dilation)


def experts(x: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    gate, up = torch.einsum("th,eih->eti", x, gate_up).chunk(2, -1)
    outputs = (F.silu(gate) * up) @ down.mT
    token = torch.arange(len(x), device=x.device)[:, None]
    return (outputs[chosen.long(), token] * weights[..., None]).sum(1)


@fk.target(
    reference=experts,
    inputs={
        "x": fk.tensor("T H", range=(-10, 10)),
        "gate_up": fk.tensor("E 2*I H", range=(-1, 1)),
        "down": fk.tensor("E H I", range=(-1, 1)),
        "chosen": fk.indices("T K", below="E", unique="K", dtype="int32"),
        "weights": fk.tensor("T K", range=(0, 1)),
    },
    dims={"T": (1, 2048), "E": (1, 40), "K": (1, 8), "H": [32, 72, 256], "I": [32, 40, 136]},
    nominal={"T": 8, "E": 4, "K": 2, "H": 32, "I": 32},
    grad=["x", "gate_up", "down", "weights"],
    precision=TF32,
)
def liger_fused_moe(
    x: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Liger-Kernel's mixture of SwiGLU experts."""
    return ops.LigerFusedMoEFunction.apply(x, gate_up, down, chosen, weights)


def mrope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: list[int]) -> Any:
    cos, sin = (
        torch.cat([part[i % 3] for i, part in enumerate(table.split(sections * 2, -1))], -1)
        for table in (cos, sin)
    )
    turned = (torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) for x in (q, k))
    return [x * cos[:, None] + y * sin[:, None] for x, y in zip((q, k), turned, strict=True)]


@fk.target(
    reference=mrope,
    inputs={
        "q": fk.tensor("B G*H T 2*D", range=VALUES),
        "k": fk.tensor("B H T 2*D", range=VALUES),
        "angles": fk.tensor("3 B T D", range=VALUES),
        "cos": fk.derived(lambda angles: angles.cos().repeat(1, 1, 1, 2)),
        "sin": fk.derived(lambda angles: angles.sin().repeat(1, 1, 1, 2)),
        "sections": fk.derived(lambda D: [D // 4, D // 3, D - D // 4 - D // 3]),
    },
    dims={"B": (1, 8), "G": (1, 7), "H": (1, 8), "T": TOKENS, "D": [8, 40, 64]},
    nominal={"B": 2, "G": 2, "H": 2, "T": 3},
    grad=["q", "k"],
    precision="dtype",
    inplace=["q", "k", "upstream"],
)
def liger_qwen2vl_mrope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: list[int]) -> Any:
    """Liger-Kernel's multimodal rotary embedding."""
    return liger.liger_qwen2vl_mrope(q, k, cos, sin, sections)
