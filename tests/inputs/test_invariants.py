"""Every input type keeps its promises under generation, mutation, shrinking and storage."""

import itertools
import json
import math
import random
from dataclasses import replace

import pytest
import torch

import fuzzkern as fk
from fuzzkern.fuzzer import mutate, simplify
from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.fuzzer.battery import battery
from fuzzkern.fuzzer.nominal import misfit, nominal_case
from fuzzkern.fuzzer.shrink import Shrinker
from fuzzkern.fuzzer.validation import read_case
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs import base
from fuzzkern.inputs.size import SizeInput
from fuzzkern.runtime.call import Operand, build_call
from fuzzkern.runtime.memory import bits

FAMILIES = {}


def family(inputs, dims, **options):
    """Registers a target with the function that checks the arguments of one of its calls."""

    def register(invariants):
        options.setdefault("reference", lambda **_: 0)
        made = fk.target(inputs=inputs, dims=dims, **options)(lambda **_: 0)
        FAMILIES[invariants.__name__] = made, invariants
        return invariants

    return register


def is_aligned(operand, *axes):
    size = operand.values.element_size()
    return all(n * size % 16 == 0 for n in (operand.offset, *(operand.strides[a] for a in axes)))


def is_dense(operand, axes):
    return operand.strides[-axes:] == torch.empty(operand.values.shape).stride()[-axes:]


def assert_layout_holds_values(operand):
    """No two different values share an address."""
    values = bits(operand.values).cpu()
    places = sum(
        torch.arange(size).view(-1, *[1] * (values.dim() - 1 - axis)) * stride
        for axis, (size, stride) in enumerate(zip(values.shape, operand.strides, strict=True))
    )
    places = torch.as_tensor(places).expand(values.shape).flatten().tolist()
    assert len(set(places)) == len(set(zip(places, values.flatten().tolist(), strict=True)))


@family(
    {
        "v": fk.tensor("B H D", strides_of="k"),
        "k": fk.tensor("B H D", contiguous="D", align=16),
        "q": fk.tensor("B H D", contiguous="H D"),
        "w": fk.tensor("H D", contiguous=True, align=16),
        "free": fk.tensor("H D", align=16),
    },
    {"B": (0, 4), "H": (1, 4), "D": (1, 9)},
    inplace=["v"],
)
def layouts(v, k, q, w, free, **dims):
    assert is_dense(q, 2) and is_dense(k, 1) and is_dense(w, 2)
    assert is_aligned(k, 0, 1) and is_aligned(w)
    assert is_aligned(free, 0) or is_aligned(free, 1)
    assert v.strides == k.strides and all(v.strides)


@family(
    {
        "above": fk.tensor("N", range=(0, None)),
        "below": fk.tensor("N", range=(None, -0.1)),
        "bias": fk.tensor("M N", range=(-3, 3), special=["-inf"]),
        "holes": fk.tensor("N", special=["nan"], optional=True),
        "counts": fk.tensor("N", dtype="int8", range=(1, None)),
    },
    {"M": (1, 4), "N": (0, 40)},
    dtypes=["float32", "float16", "bfloat16", "float8_e4m3fn"],
)
def values(above, below, bias, holes, counts, **dims):
    above, below, bias = (x.values.double() for x in (above, below, bias))
    assert ((above >= 0) & above.isfinite()).all() and ((below <= -0.1) & below.isfinite()).all()
    assert ((bias.abs() <= 3) | (bias == -math.inf)).all()
    assert holes is None or not holes.values.double().isinf().any()
    assert (counts.values >= 1).all()


@family(
    {
        "table": fk.indices("B L", below="P", unique=True, also=[-1], dtype="int32"),
        "experts": fk.indices("B L", below="E", unique="L", contiguous="L"),
        "labels": fk.indices("B", below="E", also=[-100], optional=True),
        "narrow": fk.indices("B", below="20*E", dtype="int8"),
    },
    {"B": (0, 5), "L": (1, 5), "P": (1, 2**30), "E": (1, 9)},
)
def indices(table, experts, labels, narrow, P, E, L, **dims):
    live = [index for index in table.values.flatten().tolist() if index != -1]
    assert len(set(live)) == len(live) and all(0 <= index < P for index in live)
    assert all(len(set(row) & set(range(E))) == L for row in experts.values.tolist())
    assert is_dense(experts, 1)
    assert labels is None or set(labels.values.tolist()) <= {-100, *range(E)}
    assert all(0 <= index < 20 * E for index in narrow.values.tolist())


@family(
    {
        "longest": fk.derived(lambda kv: max(kv.tolist(), default=0)),
        "kv": fk.lengths("B", low=lambda new: new, high="T+S"),
        "new": fk.lengths("B", low=1, total="T"),
        "seen": fk.lengths("B", high=lambda kv: kv - 1),
        "grid": fk.lengths("B 2", low=2, high="S", dtype="int64", optional=True),
        "starts": fk.derived(lambda new: new.cumsum(0) - new),
        "cu": fk.offsets("T", segments="B"),
        "T": SizeInput("T"),
    },
    {"B": (1, 6), "T": (0, 70), "S": (1, 40)},
)
def lengths(longest, kv, new, seen, grid, starts, cu, B, T, S):
    kv, new, seen, cu = (x.values for x in (kv, new, seen, cu))
    assert new.sum() == T and (new >= 1).all() and new.shape == (B,) and new.dtype == torch.int32
    assert (new <= kv).all() and (kv <= T + S).all() and (seen >= 0).all() and (seen < kv).all()
    assert grid is None or ((grid.values >= 2) & (grid.values <= S)).all()
    assert longest == kv.max() and starts.values.tolist() == [new[:n].sum() for n in range(B)]
    assert (cu[0], cu[-1], len(cu)) == (0, T, B + 1) and (cu.diff() >= 0).all()


@family(
    {
        "x": fk.tensor("N"),
        "k": fk.number(1, 500),
        "low": fk.number(-1.0, 1.0),
        "mode": fk.choice("wide", torch.int8),
    },
    {"N": (1, 100), "G": [1, 4]},
    where=lambda N, G, k, low, mode: 2 <= k <= N and low < 0.5 and (mode == "wide") == (G == 4),
)
def scalars(x, k, low, mode, N, G):
    assert 2 <= k <= N and -1 <= low < 0.5 and (mode, G) in (("wide", 4), (torch.int8, 1))


@family(
    {
        "cache": fk.tensor(
            "B S D",
            range=(1, 2),
            contiguous="D",
            align=16,
            dead=lambda lens, S: (torch.arange(S) >= lens[:, None])[..., None],
        ),
        "lens": fk.lengths("B", high="S"),
        "total": fk.derived(lambda cache: cache.double().sum().item()),
    },
    {"B": (1, 3), "S": (1, 9), "D": (1, 5)},
)
def dead(cache, lens, total, **dims):
    assert is_aligned(cache, 0, 1) and is_dense(cache, 1)
    for row, logical, length in zip(cache.values, cache.logical.values, lens.values, strict=True):
        assert ((row[:length] >= 1) & (row[:length] <= 2)).all()
        assert row[:length].equal(logical[:length]) and not logical[length:].any()
    assert total == cache.logical.values.double().sum()


@family(
    {
        "params": fk.list_of(fk.tensor("M N", contiguous="N", range=(0, None)), "L", ragged="M"),
        "slots": fk.list_of(fk.indices("M", below="9", unique=True), "L", ragged="M"),
        "rates": fk.list_of(fk.number(0.0, 1.0), (1, 3)),
    },
    {"L": (0, 3), "M": (1, 6), "N": (1, 5)},
)
def lists(params, slots, rates, L, M, N):
    assert len(params) == len(slots) == L and 1 <= len(rates) <= 3
    assert all(0 <= rate <= 1 for rate in rates)
    for param, slot in zip(params, slots, strict=True):
        rows = len(slot.values)
        assert 1 <= rows <= M and param.values.shape == (rows, N) and is_dense(param, 1)
        assert (param.values >= 0).all() and len(set(slot.values.tolist())) == rows


@family(
    {
        "w": fk.quantised("N K", "uint4", block=4),
        "w_scale": fk.scales("w"),
        "w_zero": fk.zero_points("w"),
        "a": fk.quantised("N K", "nvfp4"),
        "a_scale": fk.scales("a"),
        "a_global": fk.global_scale("a"),
    },
    {"N": (1, 3), "K": (1, 36)},
    reference=lambda w, a: 0,
)
def quantised(w, w_scale, w_zero, a, a_scale, a_global, N, K):
    assert w.values.shape == a.values.shape == (N, K / 2)
    assert w_scale.values.shape == (N, -(-K // 4)) and a_scale.values.shape == (N, -(-K // 16))
    for scale in (w_scale, a_scale, a_global):
        assert ((scale.values.double() > 0) & scale.values.double().isfinite()).all()
    codes = torch.stack([w.values % 16, w.values // 16], -1).flatten(1).double()
    scale, zero = (x.values.double().repeat_interleave(4, 1)[:, :K] for x in (w_scale, w_zero))
    assert w.logical.values.equal((codes - zero) * scale) and a.logical.values.isfinite().all()


def drawn(domain, rng):
    at = mutate.Context(domain, rng, [16])
    cases = [mutate.fresh(at) for _ in range(60)]
    for _ in range(3):
        cases += [mutate.mutate(case, at) for case in cases[-20:]]
    return cases + [mutate.crossover(*rng.sample(cases, 2), at) for _ in range(20)]


def shrunk(domain, case, rng):
    """What the shrinker tries when some of its steps are accepted, at random."""
    tried = []

    def still_fails(candidate, same_symptom):
        tried.append(candidate)
        return len(tried) < 60 and rng.random() < 0.2

    Shrinker(domain, case, still_fails, by_luck=False).run()
    return [*tried, *simplify.readable(case, domain)]


@pytest.mark.parametrize("name", FAMILIES)
def test_an_input_keeps_its_invariants(name, device):
    (target, invariants), rng = FAMILIES[name], random.Random(0)
    domain = target.domain
    cases = drawn(domain, rng)
    smaller = [each for case in cases[-4:] for each in shrunk(domain, case, rng)]
    assert len({case.dumps() for case in cases}) > 100 and len(smaller) > 20
    fixed = list(battery(domain))
    for case in (*cases, *smaller, *fixed):
        assert misfit(case, domain) is None
    some = (rng.sample(each, min(len(each), 40)) for each in (smaller, fixed))
    for case in itertools.chain([nominal_case(domain)], cases, *some):
        assert read_case(json.loads(case.dumps()), domain) == (case, [])
        call = build_call(target, case, device)
        for _, operand in call.operands():
            assert_layout_holds_values(operand)
        invariants(**{**call.arguments, **case.dims})


@pytest.mark.parametrize("name", FAMILIES)
def test_the_supervisor_describes_a_case_as_a_worker_does(name):
    domain = FAMILIES[name][0].domain
    copy = Domain.from_json(json.loads(json.dumps(domain.to_json())))
    assert copy.to_json() == domain.to_json() and nominal_case(copy) == nominal_case(domain)
    assert not aspects(nominal_case(copy), copy)
    for case in drawn(domain, random.Random(1))[::3]:
        found = aspects(case, copy)
        assert found == aspects(case, domain)
        for aspect in found.keys() - {"dtype", "absent", "same"}:
            for key in found[aspect]:
                assert key in copy.inputs[key].describe(
                    key, case.input_recipes()[key], aspect, case
                )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_failure_that_needs_nothing_shrinks_to_no_aspect(name):
    domain = FAMILIES[name][0].domain
    for case in drawn(domain, random.Random(2))[-3:]:
        shrinker = Shrinker(domain, case, lambda case, same_symptom: True, by_luck=False)
        shrinker.run()
        assert aspects(shrinker.case, domain).keys() <= {"scalar"}  # `where` may need one.
        assert max(shrinker.case.dims.values()) <= 6


@pytest.mark.parametrize("name", FAMILIES)
def test_a_case_has_the_same_bits_on_the_cpu_and_when_built_again(name, device):
    target = FAMILIES[name][0]
    for case in drawn(target.domain, random.Random(3))[::20]:
        here, there = (build_call(target, replace(case), on).operands() for on in (device, "cpu"))
        for (_, one), (_, other) in zip(here, there, strict=True):
            assert isinstance(one, Operand) and one.values.device.type == device
            assert bits(one.values).cpu().equal(bits(other.values))


def test_every_input_type_is_in_a_family():
    used = {spec.tag for target, _ in FAMILIES.values() for spec in target.inputs.values()}
    modules = {tag: kind.__module__ for tag, kind in base._TYPES.items()}
    ours = {tag for tag, module in modules.items() if module.startswith("fuzzkern.inputs.")}
    assert ours <= used
