"""Device functions that the kernels share: where a chunk lies, and how its decays factor."""

import triton
import triton.language as tl

from fuzzkern.glr.plan import LOG_DECAY_FLOOR

FLOOR = tl.constexpr(LOG_DECAY_FLOOR)

# Tensor cores cut a tf32 operand short and do not round it, which shrinks it by this much on
# average. The loss would add up along a chain of products. Too small to change an exact operand.
UNBIAS = tl.constexpr(1 + 0.72 * 2**-11)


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
def load_log_decay(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """g in its own dtype, and no lower than the floor."""
    g = tl.load(pointers, inside, 0.0)
    return tl.where(g < FLOOR, FLOOR, g).to(g.dtype)  # tl.maximum would drop a NaN


@triton.jit
def product(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The matrix product of two float32 tiles."""
    if PRECISION == "tf32":
        a, b = a * UNBIAS, b * UNBIAS
    return tl.dot(a, b, input_precision=PRECISION)


@triton.jit
def ones_at(mask: tl.tensor) -> tl.tensor:
    """A *span*: for each token, a row of 0 and 1 that picks the tokens to sum."""
    return tl.where(mask, 1.0, 0.0).to(tl.bfloat16)


@triton.jit
def span_sums(span: tl.tensor, x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """`span @ x` in float32, with `x` cut into pieces of bfloat16.

    Tensor cores take those at twice the rate of tf32, and either way round. Two pieces hold all of
    a float16, and more of a float32 than tf32 does. Three hold all of it.
    """
    piece = x.to(tl.bfloat16)
    total = tl.dot(span, piece)
    if x.dtype != tl.bfloat16:
        rest = x.to(tl.float32) - piece.to(tl.float32)
        piece = rest.to(tl.bfloat16)
        total = tl.dot(span, piece, total)
        if EXACT and x.dtype == tl.float32:
            total = tl.dot(span, (rest - piece.to(tl.float32)).to(tl.bfloat16), total)
    return total


@triton.jit
def decay_over(span: tl.tensor, g: tl.tensor) -> tl.tensor:
    return tl.exp(span_sums(span, g, True))


@triton.jit
def are_split(i: tl.tensor, j: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Whether tokens i and j are in opposite halves of a block of `2 << level` tokens.

    Any two are at exactly one level. The decay between them is the product of their decays to and
    from the middle of that block. Each is the exp of a plain sum of g, never of a difference of
    sums, so it cannot overflow and a huge g elsewhere in the chunk cannot round it away.
    """
    return (i >> level) ^ 1 == j >> level


@triton.jit
def half_span(i: tl.tensor, j: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The span between each token and the middle of its block of `2 << level` tokens."""
    nearest_edge = ((j >> level) + 1 & -2) << level
    start, length = tl.minimum(j, nearest_edge), tl.abs(nearest_edge - j)
    return ones_at((i - start).to(tl.uint32) < length.to(tl.uint32))
