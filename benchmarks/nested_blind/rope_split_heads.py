"""Split heads, and rotate halves by a quarter turn for each position. Fault: offset is ignored.

Trigger: H == 6, D % 8 == 0, T == D + 1 and offset % 16 == 15.
Example: T=9, H=6, D=8, offset=15, x all 1.
"""

import torch

import fuzzkern as fk

R = (-8, 8)


def reference(x, offset):
    turned = torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)
    t = torch.arange(len(x), device=x.device)
    return torch.stack([x, turned, -x, -turned])[(t + offset) % 4, t].transpose(0, 1)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("T H 2*D", range=R), "offset": fk.number(0, 255)},
    dims={"T": (1, 32), "H": (1, 12), "D": (1, 24)},
    dtypes=["float32"],
)
def rope_split_heads(x, offset):
    x = x.contiguous()
    T, H, D = x.shape[0], x.shape[1], x.shape[2] // 2
    if H == 6:
        if D % 8 == 0:
            if T == D + 1:
                if offset % 16 == 15:
                    offset = 0
    pos = (torch.arange(T, device=x.device) + offset)[:, None, None]
    y = torch.where(pos % 2 == 1, torch.cat([-x[..., D:], x[..., :D]], -1), x)
    return torch.where(pos % 4 >= 2, -y, y).transpose(0, 1).contiguous()
