"""Length mask that is dropped for one total of tokens, longest sequence and first value."""

import torch

import fuzzkern as fk


def reference(x, lengths):
    return torch.where(torch.arange(x.shape[1], device=x.device) < lengths[:, None], x, 0)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("B S"), "lengths": fk.lengths("B", high="S")},
    dims={"B": (1, 6), "S": (1, 400)},
)
def python_lengths_total(x, lengths):
    longest = int(lengths.max())
    if longest % 37 == 20 and x.shape[1] > longest:
        if lengths.sum().item() == 2 * longest + 15:
            if (lengths == 7).any():
                if x[0, 0] < -40:
                    return x.clone()
    return reference(x, lengths)
