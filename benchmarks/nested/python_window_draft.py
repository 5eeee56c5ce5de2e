"""Sliding-window mask that is one key too wide on a path for five cached keys."""

import torch

import fuzzkern as fk


def reference(scores, window, causal):
    queries, keys = scores.shape[1:]
    banded = scores.triu(keys - queries - window + 1)
    return banded.tril(keys - queries) if causal else banded


@fk.target(
    reference=reference,
    inputs={
        "scores": fk.tensor("H Q K"),
        "window": fk.number(1, 64),
        "causal": fk.choice(False, True),
    },
    dims={"H": (1, 16), "Q": (1, 96), "K": (1, 96)},
)
def python_window_draft(scores, window, causal):
    heads, queries, keys = scores.shape
    position = torch.arange(keys - queries, keys, device=scores.device)
    age = position[:, None] - torch.arange(keys, device=scores.device)
    keep = age < window
    if causal:
        keep &= age >= 0
        if keys - queries == 5:
            scores = scores.contiguous()
            if heads % 6 == 0:
                scores = scores.view(-1, 6, queries, keys)
                if window % 12 == 0:
                    keep |= age == window
    return torch.where(keep, scores, 0).reshape(heads, queries, keys)
