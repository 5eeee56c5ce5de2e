"""Quantised tensors: the bits of each format, and that only a kernel's own error is judged."""

import functools
import json
import random

import pytest
import torch

import fuzzkern as fk
from fuzzkern.crossarch.saved_call import pack, unpack
from fuzzkern.executors.saved_call import SavedCall, call_of
from fuzzkern.fuzzer import mutate
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.memory import bits
from fuzzkern.runtime.script import input_statements
from tests.support import broken, case_of

DIMS = {"M": (1, 24), "K": (1, 96)}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def declare(w, s=None, reference=lambda w: w.clone(), kernel=None, dims=DIMS, **parts):
    inputs = {"w": w, "s": s or fk.scales("w"), **parts}
    return fk.target(reference=reference, inputs=inputs, dims=dims, name="t")(
        kernel or (lambda **_: None)
    )


def nibble(word, at):
    return word >> 4 * at & 15


def signed(code):
    return code - 16 * (code > 7)


AWQ_NIBBLE = [0, 4, 1, 5, 2, 6, 3, 7]
FORMATS = {
    "per tensor": (
        {"w": fk.quantised("M K", "float8_e5m2")},
        lambda m, k, w, s: w[m][k] * s,
    ),
    "per row": (
        {"w": fk.quantised("M K", "int8", "row"), "s": fk.scales("w", "dtype", shape="M")},
        lambda m, k, w, s: w[m][k] * s[m],
    ),
    "per column": (
        {"w": fk.quantised("M K", "uint8", (None, 1)), "z": fk.zero_points("w", "int32")},
        lambda m, k, w, s, z: (w[m][k] - z[0][k]) * s[0][k],
    ),
    "tiles": (
        {"w": fk.quantised("M K", torch.float8_e4m3fn, (5, 32))},
        lambda m, k, w, s: w[m][k] * s[m // 5][k // 32],
    ),
    "int4": (
        {"w": fk.quantised("M K", "int4", 16, order="high first")},
        lambda m, k, w, s: signed(nibble(w[m][k // 2], 1 - k % 2)) * s[m][k // 16],
    ),
    "gptq": (
        {"w": fk.quantised("M K", "uint4", (4, 1), pack="int32", pack_axis=0)},
        lambda m, k, w, s: (nibble(w[m // 8][k], m % 8) - 8) * s[m // 4][k],
    ),
    "awq": (
        {
            "w": fk.quantised("M K", "uint4", (4, 1), pack="int32", order="awq"),
            "z": fk.zero_points("w", pack_axis=-1),
        },
        lambda m, k, w, s, z: (
            (nibble(w[m][k // 8], AWQ_NIBBLE[k % 8]) - nibble(z[m // 4][k // 8], AWQ_NIBBLE[k % 8]))
            * s[m // 4][k]
        ),
    ),
    "mxfp8": (
        {"w": fk.quantised("M K", "mxfp8")},
        lambda m, k, w, s: w[m][k] * 2.0 ** (s[m][k // 32] - 127),
    ),
    "mxfp4": (
        {"w": fk.quantised("M K", "mxfp4")},
        lambda m, k, w, s: E2M1[nibble(w[m][k // 2], k % 2)] * 2.0 ** (s[m][k // 32] - 127),
    ),
    "nvfp4": (
        {"w": fk.quantised("M K", "nvfp4"), "g": fk.global_scale("w")},
        lambda m, k, w, s, g: E2M1[nibble(w[m][k // 2], k % 2)] * s[m][k // 16] * g,
    ),
}


@pytest.mark.parametrize("format", FORMATS)
def test_the_reference_gets_exactly_what_the_stored_bits_mean(format, device):
    inputs, element = FORMATS[format]
    target = declare(**inputs)
    at = mutate.Context(target.domain, random.Random(0))
    cases = [case_of(target, {"M": 16, "K": 72}), *(mutate.fresh(at) for _ in range(12))]
    for case in (case for case in cases if not case.is_far):
        assert Case.loads(case.dumps()) == case
        call = build_call(target, case, device)
        stored = {name: x.values.cpu().tolist() for name, x in call.operands()}
        M, K = case.dims["M"], case.dims["K"]
        logical = call.logical.arguments["w"].values
        assert logical.tolist() == [[element(m, k, **stored) for k in range(K)] for m in range(M)]
        assert logical.isfinite().all()
        for _, x in call.operands():  # A broadcast tensor has to repeat along that axis.
            first = x.values[tuple(slice(None if stride else 1) for stride in x.strides)]
            assert torch.equal(bits(first).expand(x.values.shape), bits(x.values))
    ordinary = build_call(target, cases[0], device).logical.arguments["w"].values
    assert 0.01 < ordinary.std() < 10 and len(ordinary.unique()) > 14
    described = json.loads(json.dumps(target.domain.to_json()))
    assert Domain.from_json(described).elements(cases[0].dims) >= 16 * 72


@pytest.mark.parametrize("format", ["per row", "awq", "mxfp8", "nvfp4"])
def test_a_script_and_another_process_get_the_same_call(format, device):
    target = declare(**FORMATS[format][0])
    case = case_of(target, {"M": 8, "K": 40}, dtype="bfloat16")
    scope = {"torch": torch, "functools": functools}
    exec(input_statements(target, case, device), scope)
    sent = unpack(json.loads(json.dumps(pack(SavedCall(scope["inputs"])))))
    again, first = call_of(target, sent, device), build_call(target, case, device)
    assert torch.equal(again.logical.arguments["w"].values, first.logical.arguments["w"].values)


def scaled(w, s, block=32):
    return w.float() * s.repeat_interleave(block, 1)[:, : w.shape[1]]


@pytest.mark.parametrize("format", ["float8_e4m3fn", "int8"])
@pytest.mark.parametrize(
    "reference",
    [lambda x, w: w @ x, lambda x, w, s: (scaled(w, s) @ x.float()).to(x.dtype)],
    ids=["dequantised", "codes"],
)
def test_quantisation_is_no_error_but_a_wrong_scale_is(format, reference, device):
    def verdicts(block, dtype):
        def kernel(x, w, s):
            return (scaled(w, s, block) @ x.float()).to(x.dtype)

        w, x = fk.quantised("M K", format, 32), fk.tensor("K")
        target = declare(w, reference=reference, kernel=kernel, x=x)
        return broken(target, case_of(target, {"M": 6, "K": 65}, dtype=dtype), device)

    for dtype in ("float32", "bfloat16"):
        assert verdicts(32, dtype) == []
        assert verdicts(33, dtype) == ["CMP-01:value"]


def test_layouts_of_scales_vary_unless_they_are_declared():
    def strides(**options):
        target = declare(fk.quantised("M K", "int8", 8), fk.scales("w", **options))
        at = mutate.Context(target.domain, random.Random(0))
        cases = (mutate.fresh(at).with_dims({"M": 3, "K": 16}) for _ in range(120))
        return {build_call(target, case, "cpu").arguments["s"].strides for case in cases}

    assert strides() > {(2, 1), (1, 3)}
    assert strides(column_major=True) == {(1, 3)}
    assert strides(column_major=True, align=16) == {(1, 4)}
    assert strides(contiguous=True) == {(2, 1)}


def test_a_dead_word_is_zero_when_dequantised_whatever_its_zero_point(device):
    target = declare(fk.quantised("M K", "uint4", "row", dead=lambda K: torch.arange(K // 2) > 0))
    call = build_call(target, case_of(target, {"M": 8, "K": 8}, garbage={"w": "stale"}), device)
    logical = call.logical.arguments["w"].values
    assert logical[:, :2].any(0).all() and not logical[:, 2:].any()
    assert call.arguments["w"].values[:, 1:].any()


INT8 = fk.quantised("M K", "int8", 8)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: fk.quantised("M K", "fp6"), "unknown quantised format 'fp6'"),
        (lambda: fk.quantised("K", "int8", (8, 8)), "more sizes than"),
        (lambda: fk.quantised("K", "int8", 0), "sizes of 1 or more"),
        (lambda: fk.quantised("K", "int8", pack="int32"), "for 4-bit formats"),
        (lambda: fk.quantised("K", "uint4", order="awq"), 'needs pack="int32"'),
        (lambda: fk.quantised("K", "uint4", pack_axis=1), "no axis"),
        (lambda: fk.scales("w", range=(-1, 1)), "not negative"),
        (lambda: declare(INT8, fk.tensor("M")), "'w' has no scales"),
        (lambda: declare(INT8, t=fk.scales("w")), "'s' and 't' are both"),
        (lambda: declare(INT8, t=fk.scales("v")), "'t' belongs to an unknown input 'v'"),
        (lambda: declare(fk.tensor("M")), "'s' belongs to 'w', which is no fk.quantised"),
        (lambda: declare(fk.quantised("M K", "int8", "G")), "'w' uses unknown dim 'G'"),
        (lambda: declare(fk.quantised("M K", "mxfp4"), fk.scales("w", "half")), "must be uint8"),
        (lambda: declare(fk.quantised("M K", "nvfp4"), z=fk.zero_points("w")), "no zero points"),
        (lambda: declare(INT8, z=fk.zero_points("w", "uint8")), "cannot hold"),
        (lambda: declare(fk.quantised("M K", "int4"), dims={"M": 2, "K": 7}), "'w'.*whole words"),
    ],
)
def test_a_declaration_that_cannot_hold_is_refused(mistake, words):
    with pytest.raises(fk.HarnessError, match=words):
        mistake()


def test_scales_of_the_wrong_size_are_named():
    target = declare(INT8, fk.scales("w", shape="M"))
    with pytest.raises(fk.HarnessError, match=r"'s' has the shape \[3\], but 'w' has 3 x 2 blocks"):
        build_call(target, case_of(target, {"M": 3, "K": 9}), "cpu")
