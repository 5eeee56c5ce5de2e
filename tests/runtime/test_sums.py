"""The length of a reference's longest sum, which decides whether a case can show ORD-01."""

import functools

import pytest
import torch
import torch.nn.functional as F

from fuzzkern.runtime.reference.sums import SumMeter

REFERENCES = {
    "a product": (lambda x: x * 2, 0),
    "one addition": (lambda x: x + x, 2),
    "a maximum": (lambda x: x.amax(-1), 0),
    "a count": (lambda x: (x > 0).sum(-1), 0),
    "an empty sum": (lambda x: x[:0].sum(-1), 0),
    "the long axis": (lambda x: x.sum(-1), 200),
    "the short axis": (lambda x: x.mean(0), 3),
    "a long inner axis": (lambda x: x @ x.T, 200),
    "a long outer axis": (lambda x: x.T @ x, 3),
    "a vector": (lambda x: x @ x[0], 200),
    "a scan": (lambda x: x.cumsum(-1), 200),
    "softmax": (lambda x: x.softmax(-1), 200),
    "layer norm": (lambda x: F.layer_norm(x, (200,)), 200),
    "a norm": (lambda x: x.norm(dim=-1), 200),
    "a short filter": (lambda x: F.conv1d(x[None], x[None, :, :5]), 15),
    "attention": (lambda x: F.scaled_dot_product_attention(*[x.T[None, None]] * 3), 200),
    "scattering": (lambda x: x[:1].T[:1].index_add(0, torch.zeros(200).long(), x[:1].T), 200),
    "a recurrence": (lambda x: functools.reduce(lambda h, v: h * 0.5 + v, x.T), 200),
    "a loop of separate additions": (lambda x: [column + 1 for column in x.T], 2),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_the_longest_sum(name):
    reference, terms = REFERENCES[name]
    x = torch.ones(3, 200, dtype=torch.float64)
    with SumMeter("cpu") as meter:
        reference(x)
    assert meter.longest == terms
