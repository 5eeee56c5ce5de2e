"""A target that keeps killing its worker, for the soak and the kills. It never faults a device."""

import ctypes

import fuzzkern as fk


@fk.target(
    reference=lambda x: x * 2, inputs={"x": fk.tensor("M N")}, dims={"M": (1, 64), "N": (1, 512)}
)
def keeps_crashing(x):
    print("a chatty kernel " * 256)
    if x.shape[1] % 3 == 0:
        ctypes.string_at(0)
    return x + x
