"""The squared ReLU of RWKV-7's channel mixing, in flash-linear-attention."""

from fla.ops.rwkv7.channel_mixing import rwkv_relu_and_square_fwd
from torch import Tensor

import fuzzkern as fk


def reference(x: Tensor, inplace: bool) -> Tensor:
    return x.relu().square()


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "inplace": fk.choice(True, False)},
    dims={"M": (1, 2**20), "N": (1, 2**16)},
    inplace=["x"],
)
def fla_relu_square(x: Tensor, inplace: bool) -> Tensor:
    """flash-linear-attention's rwkv_relu_and_square_fwd."""
    return rwkv_relu_and_square_fwd(x, inplace)
