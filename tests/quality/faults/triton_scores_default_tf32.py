"""Leaves `tl.dot` at its default precision, which rounds float32 operands to tf32."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "PRC-02"


def reference(q, k):
    return q @ k.T * q.shape[-1] ** -0.5


@triton.jit
def scores(q_ptr, k_ptr, out_ptr, m, n, d, scale, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inner = tl.arange(0, DEPTH)
    q = tl.load(q_ptr + rows * d + inner[None, :], (rows < m) & (inner[None, :] < d), 0.0)
    k = tl.load(k_ptr + cols * d + inner[:, None], (cols < n) & (inner[:, None] < d), 0.0)
    tl.store(out_ptr + rows * n + cols, tl.dot(q, k) * scale, (rows < m) & (cols < n))


@fk.target(
    reference=reference,
    inputs={"q": fk.tensor("M D"), "k": fk.tensor("N D")},
    dims={"M": (1, 64), "N": (1, 64), "D": (1, 128)},
    nominal={"M": 32, "N": 32, "D": 64},
)
def triton_scores_default_tf32(q, k):
    (m, d), n = q.shape, len(k)
    out = q.new_empty(m, n)
    grid = (triton.cdiv(m, 32), triton.cdiv(n, 32))
    depth = max(triton.next_power_of_2(d), 16)
    scores[grid](q.contiguous(), k.contiguous(), out, m, n, d, d**-0.5, TILE=32, DEPTH=depth)
    return out
