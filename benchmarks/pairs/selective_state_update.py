"""One Mamba-2 decode step: updates the float32 state in place and returns the gated output.

Bug: a head finds its group of B and C as `head % groups`, not `head // heads_per_group`.
Trigger: more than one group, with more than one head in each.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def kernel(
    State,
    X,
    Dt,
    A,
    Bm,
    Cm,
    Skip,
    Z,
    Out,
    H,
    G,
    P,
    N,
    HAS_Z: tl.constexpr,
    BP: tl.constexpr,
    BN: tl.constexpr,
    BUG: tl.constexpr,
):
    b, h = tl.program_id(1).to(tl.int64), tl.program_id(2)
    p = tl.program_id(0) * BP + tl.arange(0, BP)
    n = tl.arange(0, BN)
    group = h % G if BUG else h // (H // G)
    rows = (b * H + h) * P + p
    cells = State + rows[:, None] * N + n[None, :]
    mask = (p[:, None] < P) & (n[None, :] < N)
    x = tl.load(X + rows, mask=p < P, other=0.0).to(tl.float32)
    dt = tl.load(Dt + b * H + h).to(tl.float32)
    dt = tl.where(dt <= 20.0, tl.log(1.0 + tl.exp(dt)), dt)
    b_row = tl.load(Bm + (b * G + group) * N + n, mask=n < N, other=0.0).to(tl.float32)
    c_row = tl.load(Cm + (b * G + group) * N + n, mask=n < N, other=0.0).to(tl.float32)
    state = tl.load(cells, mask=mask, other=0.0) * tl.exp(dt * tl.load(A + h))
    state += (dt * b_row)[None, :] * x[:, None]
    tl.store(cells, state, mask=mask)
    out = tl.sum(state * c_row[None, :], 1) + x * tl.load(Skip + h)
    if HAS_Z:
        z = tl.load(Z + rows, mask=p < P, other=0.0).to(tl.float32)
        out *= z * tl.sigmoid(z)
    tl.store(Out + rows, out.to(Out.dtype.element_ty), mask=p < P)


def launch(state, x, dt, a, b, c, skip, z, bug):
    batch, H, P, N = state.shape
    G = b.shape[1]
    assert state.is_contiguous() and state.dtype == torch.float32
    assert H % G == 0 and b.shape == c.shape == (batch, G, N)
    x, dt, a, b, c, skip = (t.contiguous() for t in (x, dt, a, b, c, skip))
    z = None if z is None else z.contiguous()
    out = torch.empty_like(x)
    kernel[(triton.cdiv(P, 32), batch, H)](
        state,
        x,
        dt,
        a,
        b,
        c,
        skip,
        z,
        out,
        H,
        G,
        P,
        N,
        HAS_Z=z is not None,
        BP=32,
        BN=triton.next_power_of_2(N),
        BUG=bug,
    )
    return out


def reference(state, x, dt, a, b, c, skip, z):
    b, c = (t.float().repeat_interleave(x.shape[1] // t.shape[1], 1)[:, :, None] for t in (b, c))
    dt = F.softplus(dt.float())[..., None, None]
    state.copy_(state * (dt * a[:, None, None]).exp() + dt * b * x.float()[..., None])
    out = (state * c).sum(-1) + x.float() * skip[:, None]
    if z is not None:
        out = out * F.silu(z.float())
    return out.to(x.dtype)


SPEC = {
    "reference": reference,
    "inputs": {
        "state": fk.tensor("B G*R P N", "float32", range=(-10, 10), contiguous=True),
        "x": fk.tensor("B G*R P", range=(-10, 10)),
        "dt": fk.tensor("B G*R", range=(-8, 8)),
        "a": fk.tensor("G*R", "float32", range=(-16, -0.01)),
        "b": fk.tensor("B G N", range=(-10, 10)),
        "c": fk.tensor("B G N", range=(-10, 10)),
        "skip": fk.tensor("G*R", "float32", range=(-4, 4)),
        "z": fk.tensor("B G*R P", range=(-10, 10), optional=True),
    },
    "dims": {"B": (1, 4), "G": (1, 4), "R": (1, 4), "P": (1, 64), "N": [16, 32, 64, 128]},
    "inplace": ["state"],
}


@fk.target(**SPEC)
def selective_state_update(state, x, dt, a, b, c, skip, z):
    return launch(state, x, dt, a, b, c, skip, z, bug=False)


@fk.target(**SPEC)
def selective_state_update_bug(state, x, dt, a, b, c, skip, z):
    return launch(state, x, dt, a, b, c, skip, z, bug=True)
