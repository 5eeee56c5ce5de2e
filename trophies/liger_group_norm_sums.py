"""Liger-Kernel: group norm's backward pass adds up its terms in bfloat16."""

import torch
import torch.nn.functional as F
from liger_kernel.transformers.functional import liger_group_norm

x = torch.randn(1, 64, 1024, device="cuda").bfloat16()
weight, bias = x.new_ones(64).requires_grad_(), x.new_zeros(64).requires_grad_()
half = torch.randn_like(x[..., :512])
dy = torch.cat([half, -half.flip(-1).roll(1, -1)], -1)  # The gradient of the bias is exactly 0.
(expected,) = torch.autograd.grad(F.group_norm(x, 1, weight, bias), bias, dy)
(actual,) = torch.autograd.grad(liger_group_norm(x, weight, bias, 64, 1, 1e-5), bias, dy)
torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)
