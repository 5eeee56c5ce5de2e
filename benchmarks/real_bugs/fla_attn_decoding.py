"""One decoding step of flash-linear-attention's softmax attention, over packed sequences.

Each of B sequences has its new token and a share of T earlier ones, so none is empty. G query
heads share each of H key heads.
"""

import itertools

import torch
from fla.ops.attn.decoding import attn_decoding_one_step
from torch import Tensor

import fuzzkern as fk


def with_new_tokens(earlier: Tensor) -> Tensor:
    return earlier + torch.arange(len(earlier), dtype=earlier.dtype, device=earlier.device)


def reference(q: Tensor, k: Tensor, v: Tensor, earlier: Tensor) -> Tensor:
    queries = q[0].unflatten(1, (k.shape[2], -1)) * q.shape[-1] ** -0.5
    bounds = itertools.pairwise(with_new_tokens(earlier).tolist())
    outputs = []
    for query, (start, end) in zip(queries, bounds, strict=True):
        weights = torch.einsum("hgk,thk->hgt", query, k[0, start:end]).softmax(-1)
        outputs.append(torch.einsum("hgt,thv->hgv", weights, v[0, start:end]).flatten(0, 1))
    return torch.stack(outputs)[None]


@fk.target(
    reference=reference,
    inputs={
        "q": fk.tensor("1 B H*G K"),
        "k": fk.tensor("1 T+B H K"),
        "v": fk.tensor("1 T+B H V"),
        "earlier": fk.offsets("T", segments="B"),
    },
    dims={"B": (1, 256), "T": (0, 2**17), "H": (1, 32), "G": (1, 16), "K": (1, 512), "V": (1, 512)},
    nominal={"B": 2, "T": 30, "H": 1, "G": 2, "K": 64, "V": 64},
    precision="dtype",  # The scaled query is rounded, and so are its products with the keys.
)
def fla_attn_decoding(q: Tensor, k: Tensor, v: Tensor, earlier: Tensor) -> Tensor:
    """flash-linear-attention's attn_decoding_one_step."""
    return attn_decoding_one_step(q, k, v, cu_seqlens=with_new_tokens(earlier))
