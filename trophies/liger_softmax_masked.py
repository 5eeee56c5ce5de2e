"""Liger-Kernel: softmax is NaN if the first 65,536 logits are masked with -inf."""

import torch
from liger_kernel.transformers.functional import liger_softmax

logits = torch.randn(2, 128_256, device="cuda")
logits[:, :65_536] = -torch.inf
torch.testing.assert_close(liger_softmax(logits), logits.softmax(-1))
