"""Int8 quantise-dequantise that rounds by adding a large constant; straight-through gradient."""

import torch

import fuzzkern as fk

# Float32 values near this are one apart, so adding it rounds to the nearest even integer.
MAGIC = 1.5 * 2**23


def reference(x, step):
    clipped = x.clamp(-128 * step, 127 * step)
    rounded = (x / step).round().clamp(-128, 127) * step
    return clipped + (rounded - clipped).detach()


class FakeQuantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step):
        clipped = x.clamp(-128 * step, 127 * step)
        ctx.save_for_backward(clipped == x)
        return (clipped + MAGIC * step) - MAGIC * step

    @staticmethod
    def backward(ctx, grad):
        (inside,) = ctx.saved_tensors
        return torch.where(inside, grad, 0), None


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "step": fk.choice(2**-6, 2**-10, 1.0)},
    dims={"M": (1, 16), "N": (1, 1024)},
    grad=["x"],
    nominal={"M": 8, "N": 128},
)
def fake_quantise_magic_add(x, step):
    return FakeQuantise.apply(x.float(), step).to(x.dtype)
