"""References for GDN-2, in any floating dtype and with the signature of `gdn2`.

`recurrent` is the definition and `chunked` is the kernels' algorithm, both in plain PyTorch.
`recurrent_fused` is the definition made fast on a GPU. Both results have the dtype of `v`.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fuzzkern.glr.packing import count_sequences, each_sequence, read_lengths
from fuzzkern.glr.plan import CHUNKS, chunk_size
from fuzzkern.glr.token_scan import token_scan
from fuzzkern.glr.witness import chunk_scan

__all__ = ["chunked", "chunked_native", "recurrent", "recurrent_fused"]

# From q, k, g, b * k or None, w * v and the initial state, to the unscaled o and the final state.
Scan = Callable[..., tuple[Tensor, Tensor]]


def _reference(name: str, doc: str, choose: Callable[[Tensor], Scan]) -> Scan:
    """Gives the scan that `choose` picks for `v` the signature of `gdn2`."""

    def reference(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor | None,
        b: Tensor | None,
        w: Tensor | None,
        *,
        scale: float | None = None,
        initial_state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        B, T, H, K = k.shape
        N = B if cu_seqlens is None else count_sequences(cu_seqlens, B, T)
        state = v.new_zeros(N, H, K, v.shape[-1]) if initial_state is None else initial_state
        state = state.to(v.dtype)
        run = choose(v)
        # The fused scan reads the boundaries itself. In a CUDA graph they cannot be checked first.
        is_captured = run is _fused_scan and v.is_cuda and torch.cuda.is_current_stream_capturing()
        lengths = [] if cu_seqlens is None or is_captured else read_lengths(cu_seqlens, T)
        if T == 0:
            return v.clone(), state.clone()

        def per_channel(gate: Tensor) -> Tensor:
            return (gate[..., None] if gate.dim() == 3 else gate).to(v.dtype)

        def scan(*tensors: Tensor) -> tuple[Tensor, Tensor]:
            *_, write, state = tensors
            return run(*tensors) if write.shape[1] else (write, state)

        q, k = q.to(v.dtype), k.to(v.dtype)
        g = torch.zeros_like(k) if g is None else per_channel(g).expand_as(k)
        erase = None if b is None else per_channel(b) * k
        tokens = (q, k, g, erase, v if w is None else per_channel(w) * v)
        if cu_seqlens is None:
            o, final = run(*tokens, state)
        elif run is _fused_scan:
            o, final = run(*tokens, state, cu_seqlens)
        else:
            o, final = each_sequence(scan, tokens, state, lengths)
        return (K**-0.5 if scale is None else scale) * o, final

    reference.__name__ = reference.__qualname__ = name
    reference.__doc__ = doc
    return reference


def _eager_scan(
    q: Tensor, k: Tensor, g: Tensor, e: Tensor | None, wv: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    (B, T, H, K), V = k.shape, wv.shape[-1]

    def by_token(x: Tensor, *shape: int) -> tuple[Tensor, ...]:
        return x.transpose(0, 1).reshape(T, B * H, *shape).unbind()

    state = state.reshape(B * H, K, V)
    outputs = []
    for query, key, decay, erase, write in zip(
        by_token(q, 1, K),
        by_token(k, K, 1),
        by_token(g.exp(), K, 1),
        (None,) * T if e is None else by_token(e, 1, K),
        by_token(wv, 1, V),
        strict=True,
    ):
        state = decay * state
        state = state + key * (write if erase is None else write - erase.bmm(state))
        outputs.append(query.bmm(state))
    return torch.stack(outputs).view(T, B, H, V).transpose(0, 1), state.view(B, H, K, V)


def _fused_scan(
    q: Tensor,
    k: Tensor,
    g: Tensor,
    e: Tensor | None,
    wv: Tensor,
    state: Tensor,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return token_scan(q, k, g.exp(), e, wv, state, cu_seqlens)


recurrent = _reference("recurrent", "One token at a time.", lambda v: _eager_scan)

recurrent_fused = _reference(
    "recurrent_fused",
    "`recurrent` with its loop in one Triton kernel, if `v` is float64. Differentiable once.",
    lambda v: _fused_scan if v.dtype == torch.float64 else _eager_scan,
)

chunked = _reference(
    "chunked", "One chunk at a time.", lambda v: partial(chunk_scan, chunk_size(v.shape[1]))
)

chunked_native = _reference(
    "chunked_native",
    "`chunked` with the native path's chunks, which are long even for a short input.",
    lambda v: partial(chunk_scan, CHUNKS[-1]),
)
