"""SGLang's Triton kernels that pick tokens and experts."""

from typing import Any

import torch
from _libraries import VALUES, require
from torch import Tensor

import fuzzkern as fk

renorm = require("sglang.kernels.ops.sampling.renorm_triton")
draft = require("sglang.kernels.ops.speculative.topk1")
grammar = require("sglang.kernels.ops.grammar.bitmask_ops")
softcap = require("sglang.kernels.ops.activation.softcap")
fused_gate = require("sglang.kernels.ops.moe.moe_fused_gate")
gate = require("sglang.kernels.ops.moe.gate_topk")
gemma = require("sglang.kernels.ops.moe.gemma4_routing")
router = require("sglang.kernels.ops.moe.router")
combine = require("sglang.kernels.ops.moe.moe_fused_mul_sum")

LOGITS = fk.tensor("B V", range=(-100, 100), special=["-inf"], contiguous="V")
VOCABULARY: dict[str, Any] = {"dims": {"B": (1, 2**14), "V": (1, 2**18)}, "nominal": {"B": 2}}


def top_k_renormalised(probs: Tensor, k: Tensor) -> Tensor:
    least = probs.sort(descending=True).values.gather(1, k[:, None].long() - 1)
    kept = torch.where(probs >= least, probs, 0)
    return kept / kept.sum(-1, keepdim=True)


@fk.target(
    reference=top_k_renormalised,
    inputs={
        "probs": fk.tensor("B V", range=(-50, 50), transform=lambda x: x.softmax(-1)),
        "k": fk.lengths("B", low=1, high="V"),
    },
    **VOCABULARY,
    dtypes=["float32"],
)
def sglang_top_k_renorm(probs: Tensor, k: Tensor) -> Tensor:
    """SGLang's top_k_renorm_probs_triton."""
    return renorm.top_k_renorm_probs_triton(probs, k)


@fk.target(
    reference=lambda logits: logits.argmax(-1, keepdim=True),
    inputs={"logits": LOGITS},
    **VOCABULARY,
)
def sglang_draft_argmax(logits: Tensor) -> Tensor:
    """SGLang's draft_topk1_argmax_only, on logits that may be masked."""
    return draft.draft_topk1_argmax_only(logits)[1]


def mask_tokens(logits: Tensor, bitmask: Tensor) -> None:
    bits = bitmask[..., None] >> torch.arange(32, device=logits.device) & 1
    logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


@fk.target(
    reference=mask_tokens,
    inputs={
        "logits": fk.tensor("B V", range=VALUES, contiguous=True),
        "bitmask": fk.tensor("B (V+31)//32", "int32", contiguous=True),
    },
    **VOCABULARY,
    inplace=["logits"],
)
def sglang_token_bitmask(logits: Tensor, bitmask: Tensor) -> None:
    """SGLang's apply_token_bitmask_inplace_triton, for constrained decoding."""
    grammar.apply_token_bitmask_inplace_triton(logits, bitmask)


def ranked(x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The best values, their experts, and where those are promised.

    SGLang gives a tie to the lower expert, and does not say whether 0 and -0 are one.
    """
    best, experts = (part[:, :k] for part in x.sort(descending=True, stable=True))
    zeros, negative = x == 0, x.signbit()
    has_both = (zeros & negative).any(1, keepdim=True) & (zeros & ~negative).any(1, keepdim=True)
    return best, experts, ~(has_both & (best == 0))


def stable_top_k(x: Tensor, k: int) -> Any:
    best, experts, promised = ranked(x, k)
    return best, fk.masked(experts, promised)


@fk.target(
    reference=stable_top_k,
    inputs={
        "x": fk.tensor("T E", range=VALUES, special=["-inf"], contiguous=True),
        "k": fk.choice(2, 1, 6, 8),
    },
    dims={"T": (1, 2**16), "E": (1, 1024)},
    nominal={"T": 4},
    where=lambda k, E: k <= E,
    out_dtype=["dtype", "int32"],
)
def sglang_gate_topk(x: Tensor, k: int) -> Any:
    """SGLang's gate_topk, a stable top-k for routers."""
    return gate.gate_topk(x, k)


def routing_weights(x: Tensor, weight: Tensor, cap: float, k: int) -> Tensor:
    logits = x.float() @ weight.float().T
    return (cap * (logits / cap).tanh() if cap else logits).softmax(-1).topk(k).values


@fk.target(
    reference=routing_weights,
    inputs={
        "x": fk.tensor("T H", range=(-100, 100), contiguous=True),
        "weight": fk.tensor("E H", range=(-1, 1), contiguous=True),
        "cap": fk.choice(30.0, 0.0),
        "k": fk.choice(2, 1),
    },
    dims={"T": (1, 2**16), "H": [96, 256, 512], "E": [4, 8, 16, 64]},
    nominal={"T": 4, "E": 8},
    dtypes=["bfloat16", "float16"],
    precision="tf32",
)
def sglang_moe_router(x: Tensor, weight: Tensor, cap: float, k: int) -> Tensor:
    """SGLang's fused_moe_router_shim, for the weights of the chosen experts."""
    return router.fused_moe_router_shim(cap, x, weight, k, False)[0]


@fk.target(
    reference=lambda x, weights: (x * weights[..., None]).sum(1).to(x.dtype),
    inputs={
        "x": fk.tensor(
            "T K H", range=VALUES, contiguous=True, dead=lambda experts: experts[..., None] < 0
        ),
        "weights": fk.tensor("T K", "float32", range=(0, 1), contiguous=True),
        "experts": fk.indices("T K", below=64, also=[-1], dtype="int32", contiguous=True),
    },
    dims={"T": (1, 2**17), "K": [1, 6, 8], "H": [64, 200, 7168]},
    nominal={"T": 4, "K": 6},
)
def sglang_moe_combine(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """SGLang's moe_fused_mul_sum, which skips the slots whose expert is -1."""
    return combine.moe_fused_mul_sum(x, weights, topk_ids=experts)


@fk.target(
    reference=lambda logits: logits.copy_(30 * (logits.float() / 30).tanh()),
    inputs={"logits": fk.tensor("B V", range=VALUES, special=["-inf"], contiguous="V")},
    **VOCABULARY,
    inplace=["logits"],
)
def sglang_softcap(logits: Tensor) -> Tensor:
    """SGLang's softcap_inplace_logits."""
    return softcap.softcap_inplace_logits(logits, 30.0)


def gate_weights(logits: Tensor, k: int, scoring: str) -> Tensor:
    logits = logits.float()
    best = (logits.sigmoid() if scoring == "sigmoid" else logits.softmax(-1)).topk(k).values
    return best / best.sum(-1, keepdim=True)


@fk.target(
    reference=gate_weights,
    inputs={
        "logits": fk.tensor("T E", range=(-50, 50), contiguous=True),
        "k": fk.choice(8, 1, 6),
        "scoring": fk.choice("sigmoid", "softmax"),
    },
    dims={"T": (1, 2**16), "E": [8, 72, 256, 384]},
    nominal={"T": 4},
)
def sglang_moe_fused_gate(logits: Tensor, k: int, scoring: str) -> Tensor:
    """SGLang's moe_fused_gate with a bias of zero, for the weights of the chosen experts."""
    bias = logits.new_zeros(logits.shape[1], dtype=torch.float32)
    return fused_gate.moe_fused_gate(logits, bias, k, scoring)[0].sort(descending=True).values


def gemma_routes(logits: Tensor, scales: Tensor, k: int) -> Any:
    best, experts, promised = ranked(logits.float(), k)
    weights = best.softmax(-1) * scales[experts]
    return fk.masked(weights, promised), fk.masked(experts.int(), promised)


@fk.target(
    reference=gemma_routes,
    inputs={
        "logits": fk.tensor("T E", range=(-100, 100)),
        "scales": fk.tensor("E", range=(0, 10)),
        "k": fk.choice(8, 1, 6),
    },
    dims={"T": (1, 2**17), "E": [8, 72, 128]},
    nominal={"T": 4},
)
def sglang_gemma4_routing(logits: Tensor, scales: Tensor, k: int) -> Any:
    """SGLang's gemma4_fused_routing."""
    return gemma.gemma4_fused_routing(logits, scales, k)
