"""Device functions that the kernels share: where a chunk lies, and how its decays factor."""

import triton
import triton.language as tl


@triton.jit
def locate_sequence(
    sequence: tl.tensor, bounds_ptr: tl.tensor, packed: tl.tensor, T: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a sequence (int64) starts and ends among all `B * T` tokens, and its first slot."""
    if packed > 0:
        start = tl.load(bounds_ptr + sequence)
        end = tl.load(bounds_ptr + sequence + 1)
        slot = start // CHUNK + sequence
    else:
        start = sequence * T
        end = start + T
        slot = sequence * tl.cdiv(T.to(tl.int64), CHUNK)
    return start, end, slot


@triton.jit
def locate_chunk(
    slot: tl.tensor, bounds_ptr: tl.tensor, packed: tl.tensor, T: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the chunk in a slot (int64) starts and its sequence ends. No earlier, if it is idle."""
    if packed > 0:
        sequence = slot * 0
        past = packed.to(tl.int64)
        while past - sequence > 1:
            middle = (sequence + past) // 2
            reached = tl.load(bounds_ptr + middle) // CHUNK + middle <= slot
            sequence = tl.where(reached, middle, sequence)
            past = tl.where(reached, past, middle)
    else:
        sequence = slot // tl.cdiv(T.to(tl.int64), CHUNK)
    start, end, first = locate_sequence(sequence, bounds_ptr, packed, T, CHUNK)
    return start + (slot - first) * CHUNK, end


@triton.jit
def token_rows(
    start: tl.tensor, end: tl.tensor, head: tl.tensor, H: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's rows in a `[B * T * H, channels]` input, and which belong to its sequence."""
    time = start + tl.arange(0, CHUNK)[:, None]
    return time * H + head, time < end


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
