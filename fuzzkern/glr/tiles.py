"""Device functions that the kernels share: where a chunk lies, and how its decays factor."""

import triton
import triton.language as tl


@triton.jit
def locate(
    index: tl.tensor, T: tl.tensor, H: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of chunk `index` (int64) in a `[B * T * H, channels]` input, and which exist."""
    count = (T.to(tl.int64) + (CHUNK - 1)) // CHUNK
    sequence = index // count
    time = index % count * CHUNK + tl.arange(0, CHUNK)[:, None]
    return (sequence // H * T + time) * H + sequence % H, time < T


@triton.jit
def split_decay(
    g: tl.tensor, i: tl.tensor, j: tl.tensor, level: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's decay to or from the middle of its block of `2 << level` tokens.

    Two tokens fall in opposite halves of a block at exactly one level, where
    `(i ^ j) >> level == 1`. The decay between them is the product of their two factors there.
    A factor is the exp of a plain sum of g, never of a difference of sums, so it cannot overflow
    and a huge g elsewhere in the chunk cannot round it away.

    `i` and `j` are the chunk's token numbers as a column and as a row. Returns the factors, the
    0/1 matrix of which g each one sums, and which tokens are in a later half.
    """
    half = i >> level
    later = (half & 1) == 1
    span = ((half == j >> level) & (later == (j <= i))).to(tl.float32)
    return tl.exp(tl.dot(span, g, input_precision="tf32x3")), span, later


@triton.jit
def edge_decay(g: tl.tensor, i: tl.tensor, j: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The decay from the chunk's start to each token, and from each token to the chunk's end."""
    since_start = tl.dot((j <= i).to(tl.float32), g, input_precision="tf32x3")
    until_end = tl.dot((j > i).to(tl.float32), g, input_precision="tf32x3")
    return tl.exp(since_start), tl.exp(until_end)
