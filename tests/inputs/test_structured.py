"""What structured inputs draw, how they are refused, and how a bug in them is reported."""

import dataclasses
import json
import math
import random
from collections import Counter

import pytest
import torch

import fuzzkern as fk
from fuzzkern.fuzzer import mutate
from fuzzkern.fuzzer.declared import Checklist, out_of_reach
from fuzzkern.fuzzer.nominal import misfit, nominal_case
from fuzzkern.fuzzer.seeds import seed_cases
from fuzzkern.fuzzer.shrink import Shrinker
from fuzzkern.fuzzer.validation import read_case
from fuzzkern.harness.contract import changed_terms, contract_of, under_contract
from fuzzkern.harness.sources import Source
from fuzzkern.model.case import Layout, Mark, Values
from fuzzkern.runtime.call import build_call
from tests.support import case_of, verdict_on, write_harness

DIMS = {"B": (2, 8), "N": (1, 64)}


def declare(dims=DIMS, where=None, nominal=None, **inputs):
    options = {"inputs": inputs, "dims": dims, "where": where, "nominal": nominal}
    return fk.target(reference=lambda **_: 0, **options)(lambda **_: 0)


def fresh(target, count):
    at = mutate.Context(target.domain, random.Random(0))
    return [mutate.fresh(at) for _ in range(count)]


def built(target, name, count):
    return [build_call(target, case, "cpu").arguments[name] for case in fresh(target, count)]


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (fk.tensor("B N", contiguous="B"), "'x' has contiguous='B', which is not the end of"),
        (fk.indices("B N", below="N", unique="B"), "'x' has unique='B', which is not the end of"),
        (fk.indices("B", 9, [-1], "uint8", unique=True), "'x' is uint8, which cannot hold -1"),
        (fk.tensor("B", dtype="int32", special=["nan"]), "'x' is int32, which has no nan"),
        (fk.tensor("B", dtype="float8_e4m3fn", special="-inf"), "'x' .* has no -inf"),
        (fk.tensor("B", range=(1e6, None)), "'x' has range=.* no float16 value"),
        (fk.tensor("B", dtype="int8", range=(200, None)), "'x' has range=.* no int8 value"),
        (fk.tensor("B", strides_of="z"), "'x' needs an unknown input 'z'"),
        (fk.tensor("B", strides_of="y"), "'x' takes the strides of 'y', which has another shape"),
        (fk.tensor("B N", strides_of="y", contiguous="N"), "'x' .* declared less contiguous"),
        (fk.tensor("B N", strides_of="y", align=16), "'x' .* declared less aligned"),
        (fk.tensor("B N", strides_of="x"), "need each other: x -> x"),
        (fk.derived(lambda yy: 0), "'x' needs an unknown input 'yy'"),
        (fk.tensor("B", dead=lambda x: x), "need each other: x -> x"),
        (fk.lengths("B", high="S"), "'x' uses unknown dim 'S'"),
        (fk.lengths("B", high="N", dtype="float32"), "'x' holds lengths"),
    ],
)
def test_a_declaration_that_cannot_hold_names_its_input(x, cause):
    with pytest.raises(fk.HarnessError, match=cause):
        declare(x=x, y=fk.tensor("B N"))


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (fk.indices("2 B", below="B", unique=True), r"'x' needs 2 \* B unique .* below B"),
        (fk.lengths("B", low=9, high="B"), "'x' needs low <= high"),
        (fk.lengths("B", low=2, total="B"), "'x' needs .* add up to B"),
    ],
)
def test_sizes_that_can_never_suit_an_input_name_it(x, cause):
    with pytest.raises(fk.HarnessError, match=cause):
        declare({"B": 4}, y=fk.tensor("B"), x=x)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: fk.tensor("N", align=24), "power of two"),
        (lambda: fk.tensor("N", special=["infinity"]), "unknown special value"),
        (lambda: fk.lengths("N"), "needs an upper bound"),
        (lambda: fk.derived(3), "must be a function"),
        (lambda: declare(a=fk.derived(lambda b: b), b=fk.derived(lambda a: a)), "a -> b -> a"),
        (lambda: declare(where=lambda x: x, x=fk.tensor("N")), "where names the input 'x'"),
        (lambda: declare(nominal={"k": 0}, k=fk.number(1, 2)), "k=0 is not a value"),
        (lambda: declare({}, lambda k: k > 2, {"k": 2}, k=fk.number(1, 2)), "satisfy `where`"),
    ],
)
def test_another_mistake_is_named(make, cause):
    with pytest.raises(fk.HarnessError, match=cause):
        make()


def test_a_declared_special_value_is_often_a_mask():
    target, seen = (
        declare({"B": 3, "N": (48, 64)}, x=fk.tensor("B N", special=[-math.inf])),
        Counter(),
    )
    for operand in built(target, "x", 200):
        mask = operand.values == -math.inf
        seen["any"] += bool(mask.any())
        seen["singly"] += int(mask.sum()) == 1
        seen["tail"] += bool((mask[:, -2:].all(1) & ~mask[:, 0]).any())
        seen["first block"] += bool((mask[:, :16].all(1) & ~mask[:, -1]).any())
        seen["row"] += bool(mask.all(1).any())
    assert 90 < seen["any"] < 170 and min(seen.values()) >= 8, seen


def test_outer_strides_and_aligned_offsets_still_vary():
    target = declare({"B": 3, "N": 8}, x=fk.tensor("B 2 N", contiguous="2 N", align=16))
    operands = built(target, "x", 300)
    assert {0, 16, 32} < {operand.strides[0] for operand in operands}
    assert any(operand.strides[0] % 16 for operand in operands)
    assert any(x.offset * x.values.element_size() % 32 == 16 for x in operands)


@pytest.mark.parametrize(
    ("layout", "stride"), [(Layout(), 32), (Layout(pad=(1,)), 64), (Layout(step=(0, 3)), 96)]
)
def test_alignment_does_not_swallow_a_gap(layout, stride):
    assert fk.tensor("B N", contiguous="N", align=128).placement(layout, (2, 5), "float32")[0] == (
        stride,
        1,
    )


def test_lengths_are_drawn_like_sizes():
    target = declare({"B": 5, "L": 8, "S": 24}, lens=fk.lengths("B", high="L*S"))
    batches = [operand.values.tolist() for operand in built(target, "lens", 200)]
    assert {0, 1, 23, 24, 25, 48, 63, 64, 65, 191, 192} <= {n for batch in batches for n in batch}
    assert any(len(set(batch)) == 1 and 1 < batch[0] < 192 for batch in batches)
    assert [1, 1, 1, 1, 192] in map(sorted, batches)


def test_unique_indices_reach_both_ends_of_a_huge_pool_and_are_often_padded():
    target = declare({"B": 6}, slots=fk.indices("B", below=2**40, unique=True, also=[-1]))
    batches = [operand.values.tolist() for operand in built(target, "slots", 150)]
    assert {0, 2**40 - 1} <= {index for batch in batches for index in batch}
    assert 60 < sum(-1 in batch for batch in batches) < 130
    assert batches[0] != sorted(batches[0]) and [*range(6)] in batches


def test_a_function_gets_copies_the_kernels_strides_and_the_cases_settings(device):
    target = declare(
        N=fk.derived(lambda N, other=7: N + other),
        stride=fk.derived(lambda x: x.zero_().stride(0)),
        noise=fk.derived(lambda x, N, dtype: (torch.rand(N, dtype=dtype) + x[0]).sort()),
        x=fk.tensor("B N"),
    )
    case = case_of(target, {"N": 5}, dtype="float16").with_layout("x", Layout(pad=(3,)))
    state = torch.get_rng_state()
    first, second = (build_call(target, case, device).arguments for _ in range(2))
    assert (first["N"], first["stride"]) == (12, 8) and first["x"].values.all()
    noise, order = (operand.values for operand in first["noise"])
    assert (noise.dtype, noise.device.type, order.dtype) == (torch.float16, device, torch.int64)
    assert noise.equal(second["noise"][0].values) and torch.get_rng_state().equal(state)


def test_a_failing_function_is_blamed_on_the_harness():
    verdict = verdict_on(declare(n=fk.derived(lambda N: [][N])))
    assert verdict.outcome == "invalid" and "derived function of n" in verdict.note
    verdict = verdict_on(declare(lens=fk.lengths("B", low=lambda N: N + 1, high="N")))
    assert verdict.outcome == "invalid" and "lens has no length from" in verdict.note
    with pytest.raises(fk.HarnessError, match="derived input 'meta' is a dict"):
        verdict_on(declare(meta=fk.derived(lambda: {"x": torch.ones(1)})))
    with pytest.raises(fk.HarnessError, match=r"low of input 'lens' must give .* broadcast"):
        verdict_on(declare(lens=fk.lengths("B", low=lambda B: [1] * (B + 1), high="N")))


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_derived_tensor_is_guarded_and_stays_consistent_with_its_source(device, overwrites):
    inputs = {"x": fk.tensor("N"), "twice": fk.derived(lambda x: 2 * x), "y": fk.tensor("N")}

    @fk.target(reference=lambda x, y: 2 * x + y, inputs=inputs, dims={"N": 9})
    def kernel(x, twice, y):
        assert twice.equal(2 * x)
        return twice.add_(y).clone() if overwrites else twice + y

    verdict = verdict_on(kernel, device=device)
    assert verdict.outcome == "judged" and "repeats" in verdict.exercised
    assert [v.place for v in verdict.violations] == ["twice"] * overwrites


def test_where_moves_the_nominal_scalars_only_if_it_must():
    inputs = {"k": fk.number(1, 99), "mode": fk.choice("a", "b"), "x": fk.tensor("N")}
    assert nominal_case(declare(where=lambda k, N: k <= N, **inputs).domain).scalars["k"] == 1
    case = nominal_case(declare(where=lambda k, mode: k > 4 and mode == "b", **inputs).domain)
    assert case.scalars == {"k": 5, "mode": "b"} and case.dims["N"] == 64
    case = nominal_case(declare(where=lambda k, N: k == N, nominal={"k": 7}, **inputs).domain)
    assert case.scalars["k"] == case.dims["N"] == 7


def test_a_scalar_is_often_at_the_edge_of_where():
    target = declare({"N": (100, 900)}, lambda k, N: 9 < k <= N, k=fk.number(1, 1000))
    cases = fresh(target, 200)
    assert 10 < sum(case.scalars["k"] == case.dims["N"] for case in cases) < 60
    assert 10 < sum(case.scalars["k"] == 10 for case in cases) < 60


def test_what_only_another_scalar_allows_is_drawn_and_not_out_of_reach():
    target = declare(
        {"D": [16, 256]}, lambda D, wide: (D == 256) == wide, wide=fk.choice(False, True)
    )
    assert 60 < sum(case.scalars["wide"] for case in fresh(target, 200)) < 140
    assert out_of_reach(target.domain) == {}
    plain = list(Checklist(target.domain, ()).plain_cases(everything=True))
    assert len(plain) == 7 and not any(misfit(case, target.domain) for case in plain)


def test_a_dim_shrinks_together_with_the_scalar_that_is_tied_to_it():
    target = declare(where=lambda k, N: k == N, k=fk.number(1, 99), x=fk.tensor("N"))
    case = case_of(target, {"N": 57}, scalars={"k": 57})
    shrinker = Shrinker(target.domain, case, lambda case, _: case.dims["N"] > 4, by_luck=False)
    shrinker.run()
    assert shrinker.case.scalars["k"] == shrinker.case.dims["N"] == 5


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"scalars": {"k": 9}}, "does not allow the dims .* with k=9"),
        ({"tensors": {"x": {"layout": {"order": [1]}}}}, "does not allow x transposed"),
        ({"tensors": {"ids": {"layout": {"broadcast": [0]}}}}, "does not allow ids broadcast"),
        ({"extras": {"lens": []}}, "does not allow lens"),
        ({"extras": {"lens": [1.5]}}, "does not allow lens"),
    ],
)
def test_a_stored_case_that_breaks_the_declaration_is_refused(fields, cause):
    domain = declare(
        where=lambda k, N: k <= N,
        k=fk.number(1, 9),
        x=fk.tensor("B N", contiguous="N"),
        ids=fk.indices("B", below="N", unique=True),
        lens=fk.lengths("B", high="N"),
    ).domain
    given = {"dims": {"B": 2, "N": 4}, "dtype": "float32"}
    read_case(given | {"tensors": {"x": {"layout": {"pad": [1]}}}}, domain)
    with pytest.raises(ValueError, match=cause):
        read_case(given | fields, domain)


def test_dropping_a_special_value_changes_the_contract():
    before, after = (declare(x=fk.tensor("N", special=s)) for s in (["-inf"], []))
    assert changed_terms(contract_of(before), contract_of(after)) == ["inputs"]
    assert under_contract(after, contract_of(before)).inputs["x"].admits(-math.inf)


@pytest.mark.parametrize(
    ("spec", "recipe", "words"),
    [
        (fk.lengths("B", high="N"), (0, -1), "x=[0, 9, 0] has a length of 0"),
        (fk.lengths("B", high="N"), (5,), "x=[5, 5, 5] (of at most 9)"),
        (fk.lengths("B", low=lambda N: 1, high="N"), (0, 2, -1), "x=[low, max(2, low), 9]"),
        (fk.indices("B", "N", [-1], unique=True), Mark("-1.0", ((0, 1),)), "x holding -1"),
        (fk.indices("B", "N"), Mark("1e+18", ((0, 1),)), "x holding the last index, 8"),
    ],
)
def test_a_recipe_is_put_into_words(spec, recipe, words):
    if isinstance(recipe, Mark):
        recipe = dataclasses.replace(spec.nominal(), values=Values(marks=(recipe,)))
    case = case_of(declare(x=spec), {"B": 3, "N": 9})
    (aspect,) = spec.aspects(recipe, case)
    assert spec.describe("x", recipe, aspect, case).startswith(words)


def test_seeds_beside_a_harness_are_read_by_the_targets_name(tmp_path):
    seed, warnings = {"dims": {"N": 3}, "dtype": "float16"}, []
    (tmp_path / "h.seeds.json").write_text(json.dumps({"f": [seed, {"dims": 1}]}))
    (case,) = seed_cases(Source(str(tmp_path / "h.py"), "f"), warn=warnings.append)
    assert case.dims == {"N": 3} and len(warnings) == 1
    assert seed_cases(Source(str(tmp_path / "h.py"), "g")) == []


PAGED_SUM = """
def reference(cache, table, lens):
    return torch.stack([cache[t.long()].flatten()[:n].sum() for t, n in zip(table, lens.tolist())])

@fk.target(
    reference=reference,
    inputs={
        "longest": fk.derived(lambda lens: int(lens.max())),
        "cache": fk.tensor("P S", range=(1, 2), contiguous=True),
        "table": fk.indices("B L", below="P", unique=True, dtype="int32", contiguous=True),
        "lens": fk.lengths("B", high="L*S"),
    },
    dims={"B": (1, 4), "L": (1, 4), "S": [4], "P": (1, 2**20)},
    dtypes=["float32"],
)
def paged_sum(cache, table, lens, longest):
    rows = cache[table.long()].flatten(1)[:, : max(longest, 1)]
    at = torch.arange(rows.shape[1], device=rows.device)
    return (rows * (at < lens.clamp(min=1)[:, None])).sum(1)  # Wrong for an empty sequence.
"""


def test_a_finding_shows_and_exports_its_lengths_and_tables(fuzz, cli, tmp_path):
    fuzz(write_harness(tmp_path, PAGED_SUM), "work dir", cases=15, seed=1)
    (finding,) = cli.json("findings")
    assert finding["case"]["dims"] == {"B": 1, "L": 1, "S": 4, "P": 1}
    shown = cli("show", finding["id"])
    assert all(line in shown for line in ("lens = [0]", "table = [[0]]", "longest = 0"))
    cli("export", finding["id"], "-o", tmp_path / "repro.py", "--device", "cpu")
    exec((tmp_path / "repro.py").read_text().partition("\nfk.check(")[0], script := {})
    inputs = script["inputs"]
    assert (inputs["lens"].tolist(), inputs["table"].tolist()) == ([0], [[0]])
    assert inputs["longest"] == 0
