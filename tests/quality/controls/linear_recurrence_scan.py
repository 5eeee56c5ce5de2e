"""The recurrence `h = a * h + x` as a parallel scan, and its backward as the reverse scan."""

import torch
import torch.nn.functional as F

import fuzzkern as fk


def reference(a, x):
    states = [torch.zeros_like(x[0])]
    for decay, value in zip(a, x, strict=True):
        states.append(decay * states[-1] + value)
    return torch.stack(states[1:])


def delayed(x, steps, fill=0.0):
    return F.pad(x, (0, 0, steps, 0), value=fill)[:-steps]


def scan(a, x):
    h, step = x.clone(), 1
    while step < len(x):
        h = h + a * delayed(h, step)
        a = a * delayed(a, step, fill=1.0)
        step *= 2
    return h


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, x):
        h = scan(a, x)
        ctx.save_for_backward(a, h)
        return h

    @staticmethod
    def backward(ctx, grad):
        a, h = ctx.saved_tensors
        dx = scan(delayed(a.flip(0), 1), grad.flip(0)).flip(0)
        return dx * delayed(h, 1), dx


# The scan multiplies up to T decays together; their range keeps that product a normal float32.
@fk.target(
    reference=reference,
    inputs={"a": fk.tensor("T D", range=(0.25, 1), finite=True), "x": fk.tensor("T D")},
    dims={"T": (1, 48), "D": (1, 32)},
    grad=["a", "x"],
    nominal={"T": 16, "D": 16},
)
def linear_recurrence_scan(a, x):
    return Recurrence.apply(a.float(), x.float()).to(x.dtype)
