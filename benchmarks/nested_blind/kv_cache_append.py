"""Write a token into a copy of each cache. Fault: every sequence is written at pos[0].

Trigger: S % 16 == 0, B == 3, D % 12 == 0 and pos[0] == pos[2] != pos[1].
Example: B=3, S=16, D=12, pos=[5, 9, 5], cache all 0, new all 1.
"""

import torch

import fuzzkern as fk

R = (-8, 8)


def reference(cache, new, pos):
    hit = torch.arange(cache.shape[1], device=cache.device) == pos[:, None]
    return torch.where(hit[:, :, None], new[:, None], cache)


@fk.target(
    reference=reference,
    inputs={
        "cache": fk.tensor("B S D", range=R),
        "new": fk.tensor("B D", range=R),
        "pos": fk.indices("B", below="S"),
    },
    dims={"B": (1, 8), "S": (1, 64), "D": (1, 32)},
    dtypes=["float32"],
)
def kv_cache_append(cache, new, pos):
    y, new, pos = cache.contiguous().clone(), new.contiguous(), pos.contiguous()
    B, S, D = y.shape
    if S % 16 == 0:
        if B == 3:
            if D % 12 == 0:
                if int(pos[0]) == int(pos[-1]):
                    y[:, int(pos[0])] = new
                    return y
    y[torch.arange(B, device=y.device), pos] = new
    return y
