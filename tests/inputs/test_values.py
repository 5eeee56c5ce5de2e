import hashlib
import math
import random

import pytest
import torch

import fuzzkern as fk
from fuzzkern.fuzzer import mutate
from fuzzkern.inputs.patterns import pattern
from fuzzkern.model.case import PATTERNS, Layout, Recipe
from fuzzkern.runtime.call import Operand, build_call
from fuzzkern.runtime.memory import bits
from fuzzkern.runtime.script import input_statements
from tests.support import case_of

TARGET = fk.target(
    reference=lambda x, **_: x * 2,
    inputs={
        "x": fk.tensor("M N"),
        "p": fk.tensor("M N", range=(0.1, 0.7)),
        "tame": fk.tensor("N", finite=True, optional=True),
        "mask": fk.tensor("N", dtype=torch.bool),
        "ids": fk.indices("M", below="N", also=[-100]),
        "cu": fk.offsets("N"),
        "how": fk.choice(torch.float16, "mean"),
    },
    dims={"M": (0, 9), "N": (1, 200)},
    grad=["x"],
)(lambda x, **_: x * 2)


def drawn(count):
    at = mutate.Context(TARGET.domain, random.Random(0))
    return [mutate.fresh(at).brought_near() for _ in range(count)]


def test_patterns_keep_their_bits(device):
    """Stored cases depend on this: never change the digest."""
    made = torch.cat([pattern(kind, (3, 5, 7), 12345, 1, device) for kind in PATTERNS])
    assert hashlib.sha256(made.cpu().numpy().tobytes()).hexdigest()[:16] == "41900b0a7671ccc3"


@pytest.mark.parametrize("kind", sorted({*PATTERNS} - {"onehot"}))
def test_shrinking_a_dim_moves_no_value(kind):
    assert pattern(kind, (9, 50), 7, 0, "cpu")[:4, :11].equal(pattern(kind, (4, 11), 7, 0, "cpu"))


def test_normal_values_are_standard():
    values = pattern("normal", (300, 300), 1, 0, "cpu")
    assert abs(values.mean()) < 0.02
    assert abs(values.std() - 1) < 0.02


def test_values_stay_within_what_is_declared():
    for case in drawn(400):
        made = build_call(TARGET, case, "cpu").arguments
        p, ids, cu, n = (
            made["p"].values.double(),
            made["ids"].values,
            made["cu"].values,
            case.dims["N"],
        )
        assert ((p >= 0.1) & (p <= 0.7)).all()
        assert made["tame"] is None or made["tame"].values.isfinite().all()
        assert ((ids == -100) | ((ids >= 0) & (ids < n))).all()
        assert (cu.dtype, cu[0], cu[-1]) == (torch.int32, 0, n)
        assert (cu.diff() >= 0).all()


@pytest.mark.gpu
def test_a_recipe_gives_the_same_bits_on_both_devices():
    for case in drawn(300):
        there = dict(build_call(TARGET, case, "cuda:0").operands())
        for name, here in build_call(TARGET, case, "cpu").operands():
            assert bits(here.values).equal(bits(there[name].values).cpu()), case.dumps()


def test_exported_statements_give_the_same_bits_and_strides():
    far = case_of(TARGET, {"M": 3, "N": 2}, dtype="float16").with_recipe("x", Recipe(Layout(far=1)))
    for case in [*drawn(80), far]:
        scope = {
            "torch": torch,
            "functools": __import__("functools"),
            "nan": math.nan,
            "inf": math.inf,
        }
        exec(input_statements(TARGET, case, "cpu"), scope)
        for name, built in build_call(TARGET, case, "cpu").arguments.items():
            if isinstance(built, Operand):
                written = scope["inputs"][name].detach()
                assert (written.stride(), written.storage_offset()) == (built.strides, built.offset)
                torch.testing.assert_close(written, built.values, rtol=0, atol=0, equal_nan=True)
