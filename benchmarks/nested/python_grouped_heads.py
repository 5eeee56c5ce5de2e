"""Per-group head scaling that tiles the scales where it should interleave them, on one path."""

import torch

import fuzzkern as fk


def reference(x, scale):
    return x * scale.repeat_interleave(x.shape[1] // len(scale))[:, None]


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("T G*R D"), "scale": fk.tensor("G")},
    dims={"T": (1, 32), "G": (1, 8), "R": (1, 16), "D": (1, 128)},
)
def python_grouped_heads(x, scale):
    tokens, heads, width = x.shape
    ratio = heads // len(scale)
    per_head = scale[:, None].expand(-1, ratio).flatten()
    if ratio == 6:
        per_head = torch.stack([scale] * 6, -1).flatten()
        if width % 20 == 0:
            x = x.contiguous()
            if tokens % 7 == 0:
                x = x.view(-1, 7, heads, width)
                if x.dtype == torch.float16:
                    per_head = scale.repeat(6)
    return (x * per_head[:, None]).reshape(tokens, heads, width)
