"""Liger-Kernel: fused linear cross entropy trains no weight if its input needs no gradient."""

import torch
import torch.nn.functional as F
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

hidden = torch.randn(4, 8, device="cuda")  # As from a frozen backbone.
weight = torch.randn(16, 8, device="cuda", requires_grad=True)
labels = torch.arange(4, device="cuda")
(expected,) = torch.autograd.grad(F.cross_entropy(hidden @ weight.T, labels), weight)
liger_fused_linear_cross_entropy(hidden, weight, labels).backward()
assert weight.grad is not None, "the weight got no gradient"
torch.testing.assert_close(weight.grad, expected, atol=1e-2, rtol=1e-2)
