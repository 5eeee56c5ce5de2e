"""Position mask that takes a full last page for an empty one."""

import torch

import fuzzkern as fk

PAGE = 400


def reference(x, past):
    return x.clone()


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("T D"), "past": fk.number(0, 4096)},
    dims={"T": (1, 256), "D": (1, 16)},
)
def flat_full_last_page(x, past):
    total = past + len(x)
    pages, in_last_page = -(-total // PAGE), total % PAGE
    position = past + torch.arange(len(x), device=x.device)
    return torch.where(position[:, None] < (pages - 1) * PAGE + in_last_page, x, 0)
