import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return torch.relu(x)


rows, width = 8, 32


def get_inputs():
    return [torch.randn(rows, width)]


def get_init_inputs():
    return []
