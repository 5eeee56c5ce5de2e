"""Scale each group of channels, then interleave the groups. Fault: the shuffle is skipped.

Trigger: G == 5, K % G == 0, L == K + G and scale[0] > 7.5.
Example: G=5, K=10, L=15, scale all 7.75, x a ramp.
"""

import fuzzkern as fk

R = (-8, 8)


@fk.target(
    reference=lambda x, scale: (x * scale[:, None, None]).transpose(0, 1).flatten(0, 1),
    inputs={"x": fk.tensor("G K L", range=R), "scale": fk.tensor("G", range=R)},
    dims={"G": (1, 12), "K": (1, 24), "L": (1, 64)},
    dtypes=["float32"],
)
def channel_shuffle_scale(x, scale):
    G, K, L = x.shape
    y = x.contiguous() * scale.contiguous().view(G, 1, 1)
    if G == 5:
        if K % G == 0:
            if L == K + G:
                if float(scale[0]) > 7.5:
                    return y.view(G * K, L)
    return y.transpose(0, 1).reshape(G * K, L)
