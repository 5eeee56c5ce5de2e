"""The L2 norm of a list of gradients. Each is split among programs, which add with atomics.

Bug: the size of a split is rounded down, so the last elements of a tensor are left out.
Trigger: a tensor of more than 1,024 elements whose size is no multiple of its number of splits.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def kernel(Grad, Total, n, SPLITS, BLOCK: tl.constexpr, BUG: tl.constexpr):
    share = n // SPLITS if BUG else tl.cdiv(n, SPLITS)
    begin = tl.program_id(0).to(tl.int64) * share
    end = tl.minimum(begin + share, n)
    acc = tl.zeros([BLOCK], tl.float32)
    for start in range(0, share, BLOCK):
        at = begin + start + tl.arange(0, BLOCK)
        g = tl.load(Grad + at, mask=at < end, other=0.0).to(tl.float32)
        acc += g * g
    tl.atomic_add(Total, tl.sum(acc), sem="relaxed")


def launch(grads, bug):
    assert grads and all(g.is_contiguous() for g in grads)
    total = torch.zeros((), dtype=torch.float32, device=grads[0].device)
    for g in grads:
        splits = min(triton.cdiv(g.numel(), 1024), 64)
        kernel[(splits,)](g, total, g.numel(), splits, BLOCK=512, BUG=bug)
    return total.sqrt()


def reference(grads):
    return torch.stack([g.float().norm() for g in grads]).norm()


SPEC = {
    "reference": reference,
    "inputs": {
        "grads": fk.list_of(
            fk.tensor("N", range=(-1e4, 1e4), contiguous=True), length=(1, 6), ragged="N"
        ),
    },
    "dims": {"N": (1, 8192)},
    "waive": {"ORD-02:repeat": "atomics add in any order", "EXC-02": "atomics flush subnormals"},
}


@fk.target(**SPEC)
def global_grad_norm(grads):
    return launch(grads, bug=False)


@fk.target(**SPEC)
def global_grad_norm_bug(grads):
    return launch(grads, bug=True)
