"""Writes small KernelBench-format files."""

import textwrap

HEADER = """
import os, sys, threading
import torch
import torch.nn.functional as F
from torch import nn
"""
MODEL = """
class {name}(nn.Module):
    def __init__(self{options}):
        super().__init__()
{init}
    def forward(self, {inputs}):
{forward}
"""
ROWS = "rows, width = 8, 32\ndef get_inputs(): return [torch.rand(rows, width)]\n"


def model(name, forward, init="", options="", inputs="x", before=""):
    init, forward = (textwrap.indent(textwrap.dedent(code), " " * 8) for code in (init, forward))
    body = MODEL.format(
        name=name, options=options and f", {options}", init=init, inputs=inputs, forward=forward
    )
    return HEADER + textwrap.dedent(before) + body


def reference(forward="return torch.relu(x)", sizes=ROWS, **parts):
    return model("Model", forward, **parts) + textwrap.dedent(sizes)


def candidate(forward="return torch.relu(x)", **parts):
    return model("ModelNew", forward, **parts)


def found(result):
    return {f"{f['gate']}:{f['kind']} {f['scope']}" for f in result.findings}
