"""Concatenation whose vector path skips the first column of a misaligned second input."""

import torch

import fuzzkern as fk

VECTOR, LINE, ROWS = 12, 28, 5


def reference(a, b):
    return torch.cat([a, b], -1)


@fk.target(
    reference=reference,
    inputs={"a": fk.tensor("M A"), "b": fk.tensor("M B")},
    dims={"M": (1, 32), "A": (1, 512), "B": (1, 512)},
)
def python_concat_misaligned(a, b):
    (m, left), right = a.shape, b.shape[1]
    out, peeled = a.new_zeros(m, left + right), 0
    if left % VECTOR == 0:
        a = a.unflatten(1, (-1, VECTOR))
        if (left + right) % LINE == 0:
            out = out.view(m, -1, LINE)
            if m % ROWS == 0:
                out = out.view(m // ROWS, ROWS, -1)
                if b.data_ptr() % 16:
                    peeled = 1
    out = out.view(m, left + right)
    out[:, :left] = a.flatten(1)
    out[:, left + peeled :] = b[:, peeled:]
    return out
