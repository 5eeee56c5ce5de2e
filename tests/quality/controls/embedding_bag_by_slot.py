"""Bags of embeddings summed a slot at a time, with a backward that needs no atomics."""

import torch

import fuzzkern as fk


def reference(table, ids):
    return table[ids].sum(1)


class EmbeddingBag(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, ids):
        ctx.save_for_backward(ids)
        ctx.rows = len(table)
        return sum(table[slot] for slot in reversed(ids.unbind(1)))

    @staticmethod
    def backward(ctx, grad):
        (ids,) = ctx.saved_tensors
        rows = torch.arange(ctx.rows, device=ids.device)
        uses = (ids == rows[:, None, None]).sum(-1, keepdim=True)
        return torch.where(uses > 0, uses * grad, 0).sum(1), None


@fk.target(
    reference=reference,
    inputs={"table": fk.tensor("V D"), "ids": fk.indices("B L", below="V")},
    dims={"V": (1, 64), "D": (1, 32), "B": (1, 16), "L": (1, 16)},
    grad=["table"],
    nominal={"V": 32, "D": 16, "B": 8, "L": 8},
)
def embedding_bag_by_slot(table, ids):
    return EmbeddingBag.apply(table.float(), ids).to(table.dtype)
