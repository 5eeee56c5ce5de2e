"""`init`: a starter harness."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from fuzzkern.cli.common import say
from fuzzkern.errors import UsageError

_STARTER = '''\
"""A fuzzkern harness. Put your own kernel and reference in place of these."""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def scale_kernel(x, w, y, width, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    inside = columns < width  # To see a finding, make this <=.
    row = tl.load(x + offsets, mask=inside).to(tl.float32)
    weights = tl.load(w + columns, mask=inside).to(tl.float32)
    tl.store(y + offsets, row * weights, mask=inside)


def reference(x, w):
    """Plain PyTorch. It is given float64, and you give no tolerance."""
    return x * w


@fk.target(
    reference=reference,
    # Shapes, by the names of dims. See also fk.indices, fk.offsets, fk.choice and fk.number.
    inputs={"x": fk.tensor("M N"), "w": fk.tensor("N")},
    # Every size that the kernel is meant to take: (low, high), or a list of sizes.
    dims={"M": (1, 256), "N": (1, 4096)},
    dtypes=["float32", "float16", "bfloat16"],
    # grad=["x", "w"],  # Checks these gradients, if the kernel has a backward pass.
    # precision="tf32",  # If the kernel rounds operands on purpose, as tl.dot does by default.
    # rejects=ValueError,  # How it refuses inputs that it does not support.
)
def scale(x, w):
    """Scales each column of x."""
    x, w = x.contiguous(), w.contiguous()  # Inputs come with all kinds of strides.
    y = torch.empty_like(x)
    rows, width = x.shape
    scale_kernel[rows, triton.cdiv(width, 512)](x, w, y, width, BLOCK=512)
    return y
'''


@click.command()
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False), default="harness.py")
def init(file: Path) -> None:
    """Write a starter harness to FILE, by default harness.py. Never overwrites."""
    file = file.expanduser()
    if file.suffix != ".py":
        raise UsageError(f"a harness is a Python file, so its name must end in .py: {file}")
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with file.open("x", encoding="utf-8") as output:
            output.write(_STARTER)
    except FileExistsError:
        raise UsageError(f"{file} exists already; name another file") from None
    say(f"wrote {file}\nnext: fuzzkern run --target {shlex.quote(str(file))} --seconds 10")
