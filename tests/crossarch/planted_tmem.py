"""Three products that share an operand. They are right, and fit Hopper at every width.

Past 128 columns each accumulator is 128 x 256, so Blackwell needs 768 columns of tensor memory.
"""

import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit(do_not_specialize=["K", "N"], do_not_specialize_on_alignment=["x", "w", "y"])
def three_products(x, w, y, K, N, BLOCK: tl.constexpr):
    rows, columns, inner = tl.arange(0, 128), tl.arange(0, BLOCK), tl.arange(0, 16)
    first = tl.zeros((128, BLOCK), tl.float32)
    second = tl.zeros((128, BLOCK), tl.float32)
    third = tl.zeros((128, BLOCK), tl.float32)
    for start in range(0, K, 16):
        left = tl.load(x + rows[:, None] * K + start + inner)
        right = w + (start + inner[:, None]) * N + columns
        first = tl.dot(left, tl.load(right, columns < N, 0), first)
        second = tl.dot(left, tl.load(right + K * N, columns < N, 0), second)
        third = tl.dot(left, tl.load(right + 2 * K * N, columns < N, 0), third)
    tl.store(y + rows, tl.sum(first, 1))
    tl.store(y + 128 + rows, tl.sum(second, 1))
    tl.store(y + 256 + rows, tl.sum(third, 1))


@fk.target(
    reference=lambda x, w: (x @ w).sum(-1),
    inputs={"x": fk.tensor("128 32", range=(-4, 4)), "w": fk.tensor("3 32 N", range=(-4, 4))},
    dims={"N": (1, 256)},
    dtypes=["float16"],
)
def planted_tmem(x, w):
    y, width = x.new_empty(3, 128), w.shape[-1]
    block = 16 if width <= 16 else 128 if width <= 128 else 256
    three_products[(1,)](x.contiguous(), w.contiguous(), y, 32, width, block, num_warps=8)
    return y
