"""An exponential moving average over time, h = decay * h + (1 - decay) * x, with a decay for each
channel and an optional initial state. Returns every step and the final state in float32.

Bug: the initial state is loaded without its batch offset, so all sequences share the first's.
Trigger: an initial state with different rows, and a batch of more than one.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def ema_kernel(
    X, DECAY, H0, Y, HT, T, D, HAS_H0: tl.constexpr, BLOCK_D: tl.constexpr, BUG: tl.constexpr
):
    b = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    mask = d < D
    decay = tl.load(DECAY + d, mask=mask, other=0.0).to(tl.float32)
    gain = 1.0 - decay
    h = tl.zeros((BLOCK_D,), tl.float32)
    if HAS_H0:
        state = d if BUG else b * D + d
        h = tl.load(H0 + state, mask=mask, other=0.0).to(tl.float32)
    offsets = b * T * D + d
    for _ in range(T):
        x = tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32)
        h = decay * h + gain * x
        tl.store(Y + offsets, h, mask=mask)
        offsets += D
    tl.store(HT + b * D + d, h, mask=mask)


def launch(x, decay, initial_state, bug):
    B, T, D = x.shape
    assert decay.shape == (D,)
    x, decay = x.contiguous(), decay.contiguous()
    if initial_state is not None:
        assert initial_state.shape == (B, D) and initial_state.dtype == torch.float32
        initial_state = initial_state.contiguous()
    y, final_state = torch.empty_like(x), x.new_empty(B, D, dtype=torch.float32)
    ema_kernel[(B, triton.cdiv(D, 128))](
        x,
        decay,
        initial_state,
        y,
        final_state,
        T,
        D,
        HAS_H0=initial_state is not None,
        BLOCK_D=128,
        BUG=bug,
    )
    return y, final_state


def reference(x, decay, initial_state):
    h = torch.zeros_like(x[:, 0]).float() if initial_state is None else initial_state
    steps = []
    for x_t in x.float().unbind(1):
        h = decay * h + (1 - decay) * x_t
        steps.append(h)
    return torch.stack(steps, 1).to(x.dtype), h


SPEC = {
    "reference": reference,
    "inputs": {
        "x": fk.tensor("B T D", range=(-100, 100)),
        "decay": fk.tensor("D", dtype="float32", range=(0, 1)),
        "initial_state": fk.tensor("B D", dtype="float32", range=(-100, 100), optional=True),
    },
    "dims": {"B": (1, 4), "T": (1, 64), "D": (1, 256)},
}


@fk.target(**SPEC)
def ema_scan(x, decay, initial_state):
    return launch(x, decay, initial_state, bug=False)


@fk.target(**SPEC)
def ema_scan_bug(x, decay, initial_state):
    return launch(x, decay, initial_state, bug=True)
