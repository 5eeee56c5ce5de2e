"""The two kernels of RG-LRU. With a = exp(g) and m = sqrt(1 - a^2), per channel:

    h_t = a_t h_{t-1} + m_t i_t x_t
    dh_t = dy_t + a_{t+1} dh_{t+1}

Each is an associative scan within a chunk of tokens, and a loop over chunks. The scan adds
log-decays and does not multiply decays: float32 rounds a decay of 1 - 1e-8 to 1, but keeps its log.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

# The derivative of m is -a^2 / m, which is infinite at a = 1. Griffin's code clips the square
# root's derivative at 1,000, and so in effect divides by no m below this.
SMALLEST_DIVISOR = tl.constexpr(5e-4)


@triton.jit
def decayed(h: tl.tensor, g: tl.tensor) -> tl.tensor:
    """exp(g) h, in two steps because exp(g) can underflow where the product does not."""
    half = tl.exp(0.5 * g)
    return h * half * half


@triton.jit
def join(
    g_first: tl.tensor, h_first: tl.tensor, g_second: tl.tensor, h_second: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return g_first + g_second, decayed(h_first, g_second) + h_second


@triton.jit
def scan_chunk(
    carry: tl.tensor, g: tl.tensor, write: tl.tensor, is_last: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The state after each row, and that of the row which `is_last`."""
    since_start, h = tl.associative_scan((g, write), 0, join)
    h += decayed(carry, since_start)
    return h, tl.sum(tl.where(is_last, h, 0.0), 0, keep_dims=True)


@triton.jit
def input_scale(g: tl.tensor) -> tl.tensor:
    """m, without the cancellation of 1 - a^2. expm1 would flush a subnormal g, whose m is not."""
    return tl.sqrt_rn(tl.where(g > -1e-10, -2 * g, -libdevice.expm1(2 * g)))


@triton.jit
def locate_program(
    bounds_ptr: tl.tensor, T: tl.tensor, D: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, its first token, its length, and a row of its channels."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(D, BLOCK)
    sequence = program // blocks
    if bounds_ptr is None:
        start, length = sequence * T, T.to(tl.int64)
    else:
        start = tl.load(bounds_ptr + sequence).to(tl.int64)
        length = tl.load(bounds_ptr + sequence + 1).to(tl.int64) - start
    return sequence, start, length, program % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit(do_not_specialize=["T", "keep"])
def lru_forward(
    x_ptr: tl.tensor,
    i_ptr: tl.tensor,
    g_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    y_ptr: tl.tensor,
    final_ptr: tl.tensor,
    history_ptr: tl.tensor,
    keep: tl.tensor,
    T: tl.tensor,
    D: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`y` is h in the dtype of `x`. With `keep`, `history` is h in float32."""
    sequence, start, length, channels = locate_program(bounds_ptr, T, D, BLOCK)
    rows, is_channel = tl.arange(0, CHUNK)[:, None], channels < D

    carry = tl.load(initial_ptr + sequence * D + channels, is_channel, 0.0)
    for done in range(0, length, CHUNK):
        at = (start + done + rows) * D + channels
        live = (done + rows < length) & is_channel
        x = tl.load(x_ptr + at, live, 0.0).to(tl.float32)
        i = tl.load(i_ptr + at, live, 0.0).to(tl.float32)
        g = tl.load(g_ptr + at, live, 0.0).to(tl.float32)

        is_last = rows == tl.minimum(length - done, CHUNK) - 1
        h, carry = scan_chunk(carry, g, input_scale(g) * (i * x), is_last)
        tl.store(y_ptr + at, h, live)
        tl.store(history_ptr + at, h, live & (keep != 0))
    tl.store(final_ptr + sequence * D + channels, carry, is_channel)


@triton.jit(do_not_specialize=["T"])
def lru_backward(
    x_ptr: tl.tensor,
    i_ptr: tl.tensor,
    g_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    history_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    d_final_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    di_ptr: tl.tensor,
    dg_ptr: tl.tensor,
    d_initial_ptr: tl.tensor,
    T: tl.tensor,
    D: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A chunk's rows run back in time, from the sequence's last token."""
    sequence, start, length, channels = locate_program(bounds_ptr, T, D, BLOCK)
    rows, is_channel = tl.arange(0, CHUNK)[:, None], channels < D

    initial = tl.load(initial_ptr + sequence * D + channels, is_channel, 0.0)
    carry = tl.load(d_final_ptr + sequence * D + channels, is_channel, 0.0)
    for done in range(0, length, CHUNK):
        time = length - 1 - done - rows
        at = (start + time) * D + channels
        live = (time >= 0) & is_channel
        g_next = tl.load(g_ptr + at + D, live & (time < length - 1), 0.0).to(tl.float32)
        dy = tl.load(dy_ptr + at, live, 0.0).to(tl.float32)
        is_last = rows == tl.minimum(length - done, CHUNK) - 1
        dh, carry = scan_chunk(carry, g_next, dy, is_last)

        x = tl.load(x_ptr + at, live, 0.0).to(tl.float32)
        i = tl.load(i_ptr + at, live, 0.0).to(tl.float32)
        g = tl.load(g_ptr + at, live, 0.0).to(tl.float32)
        before = tl.load(history_ptr + at - D, live & (time > 0), 0.0)
        before = tl.where(time > 0, before, initial)
        m = input_scale(g)
        dm = dh * (i * x)
        dg = decayed(dh * before, g) - decayed(dm, 2 * g) / tl.maximum(m, SMALLEST_DIVISOR)
        tl.store(dx_ptr + at, dh * m * i, live)
        tl.store(di_ptr + at, dh * m * x, live)
        tl.store(dg_ptr + at, dg, live)

    g_first = tl.load(g_ptr + start * D + channels, is_channel & (length > 0), 0.0).to(tl.float32)
    tl.store(d_initial_ptr + sequence * D + channels, decayed(carry, g_first), is_channel)
