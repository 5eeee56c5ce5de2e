"""A matrix transpose in 32 x 32 tiles, launched in groups of 4 tile rows for cache reuse.

Bug: the last group of tile rows is taken to be full, so some of its tiles are never written.
Trigger: more than 4 tile rows, their number no multiple of 4, and more than one tile column.
"""

import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def transpose_kernel(
    X, Y, M, N, stride_xm, stride_xn, BLOCK: tl.constexpr, GROUP: tl.constexpr, BUG: tl.constexpr
):
    pid = tl.program_id(0)
    tiles_m, tiles_n = tl.cdiv(M, BLOCK), tl.cdiv(N, BLOCK)
    per_group = GROUP * tiles_n
    first = pid // per_group * GROUP
    group_rows = tl.minimum(tiles_m if BUG else tiles_m - first, GROUP)
    pid_m = first + pid % per_group % group_rows
    pid_n = pid % per_group // group_rows
    m = pid_m.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    n = pid_n.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tile = tl.load(
        X + m[:, None] * stride_xm + n[None, :] * stride_xn,
        mask=(m[:, None] < M) & (n[None, :] < N),
    )
    tl.store(
        Y + n[:, None] * M + m[None, :], tl.trans(tile), mask=(n[:, None] < N) & (m[None, :] < M)
    )


def launch(x, bug):
    assert x.ndim == 2
    M, N = x.shape
    y = x.new_empty(N, M)
    grid = (triton.cdiv(M, 32) * triton.cdiv(N, 32),)
    transpose_kernel[grid](x, y, M, N, *x.stride(), BLOCK=32, GROUP=4, BUG=bug)
    return y


def reference(x):
    return x.t().contiguous()


SPEC = {
    "reference": reference,
    "inputs": {"x": fk.tensor("M N")},
    "dims": {"M": (1, 300), "N": (1, 300)},
}


@fk.target(**SPEC)
def tiled_transpose(x):
    return launch(x, bug=False)


@fk.target(**SPEC)
def tiled_transpose_bug(x):
    return launch(x, bug=True)
