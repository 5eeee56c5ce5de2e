"""Liger-Kernel's and torch's modules under `fk.module`, as they are and with a planted fault.

fuzzkern run --target benchmarks/module_targets.py --cases 200

Each `planted_` target should have one finding, in the parameter or buffer that its name gives.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from liger_kernel.transformers.layer_norm import LigerLayerNorm
from liger_kernel.transformers.rms_norm import LigerRMSNorm
from liger_kernel.transformers.swiglu import LigerSwiGLUMLP
from torch import nn

import fuzzkern as fk

ROWS = {
    "inputs": {"x": fk.tensor("M N", range=(-100, 100))},
    "dims": {"M": (2, 64), "N": (1, 512)},
    "nominal": {"M": 4},
    "grad": ["x"],
    "inplace": ["upstream"],
}


def rms_norm(N):
    return nn.RMSNorm(N, eps=1e-6)


class SwiGLU(nn.Module):
    def __init__(self, N, D):
        super().__init__()
        self.w1, self.w3, self.w2 = (nn.Linear(*s, bias=False) for s in ((N, D), (N, D), (D, N)))

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


def liger_mlp(N, D):
    return LigerSwiGLUMLP(SimpleNamespace(hidden_size=N, intermediate_size=D, hidden_act="silu"))


class DropsLastRow(LigerRMSNorm):
    """Of an odd number of rows, the last adds nothing to the weight's gradient."""

    def forward(self, x):
        if len(x) % 2 == 0:
            return super().forward(x)
        last = F.rms_norm(x[-1:], x.shape[1:], self.weight.detach(), self.variance_epsilon)
        return torch.cat([super().forward(x[:-1]), last])


class Unfused(nn.BatchNorm1d):
    correction = 1

    def forward(self, x):
        wide, mean, variance = x.float(), self.running_mean.float(), self.running_var.float()
        if self.training:
            mean, variance = wide.mean(0), wide.var(0, correction=0)
            with torch.no_grad():
                tracked = wide.var(0, correction=self.correction)
                self.running_mean.copy_(0.9 * self.running_mean.float() + 0.1 * mean)
                self.running_var.copy_(0.9 * self.running_var.float() + 0.1 * tracked)
                self.num_batches_tracked += 1
        normed = (wide - mean) * (variance + self.eps).rsqrt()
        return (normed * self.weight + self.bias).to(x.dtype)


class TracksBiasedVariance(Unfused):
    correction = 0


def batch_norm(N):
    return nn.BatchNorm1d(N)


rms = fk.module(lambda N: LigerRMSNorm(N), rms_norm, **ROWS)
layer = fk.module(lambda N: LigerLayerNorm(N, 1e-5, True), lambda N: nn.LayerNorm(N), **ROWS)
mlp = fk.module(liger_mlp, SwiGLU, **ROWS | {"dims": ROWS["dims"] | {"D": (1, 256)}})
torchs = fk.module(batch_norm, lambda N: Unfused(N), **ROWS)
unfused = fk.module(lambda N: Unfused(N), batch_norm, **ROWS)
weight = fk.module(lambda N: DropsLastRow(N), rms_norm, name="planted_weight", **ROWS)
variance = fk.module(
    lambda N: TracksBiasedVariance(N), batch_norm, name="planted_running_var", **ROWS
)
