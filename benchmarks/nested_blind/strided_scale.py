"""Scale a matrix of any layout. Fault: a column-major path reads storage as row-major.

Trigger: x.stride(0) == 1 < x.stride(1), M % 16 == 0, N % M == 0 and alpha == -3.
Example: M=16, N=32, strides (1, 16), alpha=-3, x a ramp.
"""

import fuzzkern as fk

R = (-8, 8)


@fk.target(
    reference=lambda x, alpha: x * alpha,
    inputs={"x": fk.tensor("M N", range=R), "alpha": fk.number(-8, 8)},
    dims={"M": (1, 128), "N": (1, 128)},
    dtypes=["float32"],
)
def strided_scale(x, alpha):
    M, N = x.shape
    if x.stride(0) == 1 and x.stride(1) > 1:
        if M % 16 == 0:
            if N % M == 0:
                if alpha == -3:
                    return x.t().contiguous().view(M, N) * alpha
    return x.contiguous() * alpha
