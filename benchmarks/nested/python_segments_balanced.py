"""Segment ids that merge two segments, when the longest and the first stand in one relation."""

import torch

import fuzzkern as fk


def reference(x, bounds):
    return x * torch.bucketize(torch.arange(len(x), device=x.device), bounds[1:].long(), right=True)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("T"), "bounds": fk.offsets("T")},
    dims={"T": (1, 2000)},
)
def python_segments_balanced(x, bounds):
    edges = bounds.tolist()
    if len(edges) > 3:
        first, last = edges[1] - edges[0], edges[-1] - edges[-2]
        if first % 50 == 23:
            if last == 2 * first + 9:
                if len(x) % 17 == 5:
                    edges[1] += 1
    ends = torch.tensor(edges[1:], device=x.device)
    return x * torch.bucketize(torch.arange(len(x), device=x.device), ends, right=True)
