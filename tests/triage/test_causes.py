"""Causes, lines, hints and declarations of real kernels, found without a worker process."""

import math
from dataclasses import replace

import pytest
import torch

import fuzzkern as fk
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.harness import loading
from fuzzkern.harness.sources import Source
from fuzzkern.model.case import Layout, Mark, Values
from fuzzkern.model.finding import Finding
from fuzzkern.triage import attribution, words
from fuzzkern.triage.analysis import FailureAnalysis
from fuzzkern.triage.challenges import rescaled
from tests.support import case_of, verdict_on, write_harness

ROWS = {"inputs": {"x": fk.tensor("M N")}, "dims": {"M": (1, 8), "N": (1, 200)}}


@pytest.fixture
def triaged(device):
    """Gives the finding for a failing case, which is already the smallest."""

    def run(target, case):
        (violation, *_) = verdict_on(target, case, device).violations
        executor = InProcessExecutor(target, "cuda:0" if device == "cuda" else device)
        analysis = FailureAnalysis(target.domain, executor, case, violation)
        assert analysis.attempt(case, same_symptom=False)
        finding = Finding(
            "id", "t", "", violation.gate, violation.kind, violation, case, case, 0, (1, 1)
        )
        finding = attribution.with_gate(finding, analysis, analysis.cause())
        said = words.depends_on(analysis.case, target.domain, finding.cause, {})
        return replace(finding, depends_on=said)

    return run


def test_a_relation_is_found_though_the_nominal_case_fails(triaged):
    @fk.target(
        reference=lambda state, w: (state[:, 1 - len(w) :] * w[1:]).sum(1),
        inputs={"state": fk.tensor("D L"), "w": fk.tensor("W")},
        dims={"D": (1, 64), "W": (2, 4), "L": (1, 8)},
        where=lambda L, W: L >= W - 1,
        dtypes=["float32"],
    )
    def oldest(state, w):
        return (state[:, : len(w) - 1] * w[1:]).sum(1)

    finding = triaged(oldest, case_of(oldest, {"D": 1, "W": 2, "L": 2}))
    assert (finding.gate, finding.depends_on) == ("CMP-03", ("L > W - 1",))
    assert "where the rule holds, and on 0 of" in words.evidence(finding.cause)


def test_a_padding_index_is_the_cause(triaged):
    @fk.target(
        reference=lambda pool, slots: pool[slots] * (slots >= 0)[:, None],
        inputs={"pool": fk.tensor("P D"), "slots": fk.indices("B", "P", also=[-1], unique=True)},
        dims={"P": (1, 32), "B": (1, 8), "D": (1, 16)},
        dtypes=["float32"],
    )
    def gather(pool, slots):
        return pool[slots]

    case = case_of(gather, {"P": 1, "B": 1, "D": 1}).with_values(
        "slots", Values(marks=(Mark("-1.0"),))
    )
    assert triaged(gather, case).depends_on[0] == "slots[i] = -1 for some i"


def test_a_length_of_zero_is_the_cause(triaged):
    @fk.target(
        reference=lambda lens: (lens > 0).float(),
        inputs={"lens": fk.lengths("B", high="S")},
        dims={"B": (1, 8), "S": (1, 100)},
        dtypes=["float32"],
    )
    def is_live(lens):
        return (lens >= 0).float()

    case = case_of(is_live, {"B": 1, "S": 1}).with_recipe("lens", (0,))
    assert triaged(is_live, case).depends_on[0] == "lens[i] = 0 for some i"


def test_a_dead_element_is_the_cause(triaged):
    def dead(lens, S):
        return torch.arange(S, device=lens.device) >= lens[:, None]

    @fk.target(
        reference=lambda v, lens: v.sum(1),
        inputs={"v": fk.tensor("B S", dead=dead), "lens": fk.lengths("B", high="S")},
        dims={"B": (1, 4), "S": (1, 40)},
        dtypes=["float32"],
    )
    def weighted(v, lens):
        return (v * ~dead(lens, v.shape[1])).sum(1)

    case = case_of(weighted, {"B": 1, "S": 1}, garbage={"v": "nan"}).with_recipe("lens", (0,))
    assert triaged(weighted, case).depends_on[0] == "v holds NaN or Inf in a dead element"


def test_a_copy_that_spares_strided_inputs_is_part_of_the_rule(triaged):
    inputs = dict.fromkeys("abcd", fk.tensor("M N"))

    @fk.target(reference=lambda a, b, c, d: a + b + c + d, inputs=inputs, dims=ROWS["dims"])
    def add(a, b, c, d):
        total = (a.float() + b.float() + c.float() + d.float()).to(a.dtype)
        c.contiguous().zero_()
        return total

    assert triaged(add, case_of(add, {"M": 1, "N": 1})).depends_on == ("c is contiguous",)


def test_a_rule_about_one_infinity_is_tried_on_the_other(triaged):
    inputs = dict.fromkeys("xy", fk.tensor("M N"))

    @fk.target(reference=lambda x, y: x + y, inputs=inputs, dims=ROWS["dims"], dtypes=["float32"])
    def add(x, y):
        assert not (x.isinf().any() and y.isinf().any())
        return x + y

    masked = Values(marks=(Mark("-inf"),))
    case = case_of(add, {"M": 1, "N": 1}).with_values("x", masked).with_values("y", masked)
    assert str(triaged(add, case).cause.when) == "x holds Inf or -Inf and y holds Inf or -Inf"


@pytest.mark.parametrize("limit", [11, 88, 700])
def test_a_limit_on_values_is_found_to_within_a_hundredth(triaged, limit):
    inputs = {"x": fk.tensor("M N", finite=True)}

    @fk.target(reference=lambda x: x + 0, inputs=inputs, dims=ROWS["dims"], dtypes=["float32"])
    def copy(x):
        assert x.max() <= limit
        return x.clone()

    case = case_of(copy, {"M": 1, "N": 1}).with_values("x", Values("constant", scale=1024.0))
    (clause,) = triaged(copy, case).cause.when.clauses
    assert (clause.terms, clause.value) == ((("max(x)",),), pytest.approx(limit, rel=0.01))


def test_a_limit_on_one_input_is_not_called_needed_if_another_fails_too(triaged):
    inputs = dict.fromkeys("xy", fk.tensor("M N", finite=True))

    @fk.target(reference=lambda x, y: x + y, inputs=inputs, dims=ROWS["dims"], dtypes=["float32"])
    def add(x, y):
        assert max(x.max(), y.max()) < 1e30
        return x + y

    case = case_of(add, {"M": 1, "N": 1}).with_values("x", Values("constant", scale=2.0**110))
    when = triaged(add, case).cause.when
    assert when.sufficient and not when.necessary


def test_values_at_the_end_of_float64_are_not_scaled_past_it(triaged):
    inputs = {"x": fk.tensor("M N", "float64", finite=True)}

    @fk.target(reference=lambda x: x + 0, inputs=inputs, dims=ROWS["dims"], dtypes=["float32"])
    def copy(x):
        assert x.max() < 1e307
        return x.clone()

    case = case_of(copy, {"M": 1, "N": 1}).with_values("x", Values("constant", scale=1e308))
    assert math.isfinite(rescaled(["x"], 32.0, case).tensors["x"].values.scale)
    assert triaged(copy, case).gate == "RUN-01"


def test_a_rule_is_tested_on_values_that_draws_seldom_give(triaged):
    inputs, dims = {"live": fk.tensor("B", dtype="bool")}, {"B": (1, 256)}

    @fk.target(reference=lambda live: live.float(), inputs=inputs, dims=dims, dtypes=["float32"])
    def ones(live):
        return torch.ones(len(live), device=live.device)

    cases = (case_of(ones, {"B": 1}, seed=seed) for seed in range(20))
    case = next(case for case in cases if verdict_on(ones, case).violations)
    assert triaged(ones, case).depends_on[0] == "live holds False"


SPLIT = """
import triton, triton.language as tl

@triton.jit
def copy(x, y, N, BLOCK: tl.constexpr):
    for start in range(0, N, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(x + tl.arange(0, BLOCK), at < N), at < N)

@fk.target(reference=lambda x: x.clone(), inputs={"x": fk.tensor("N", contiguous=True)},
           dims={"N": (1, 200)}, dtypes=["float32"])
def tiled(x):
    y = torch.empty_like(x)
    if len(x) % 2:
        y.zero_()
    block = 64 if len(x) <= 64 else 32
    copy[(1,)](x, y, len(x), block)
    return y
"""


def test_only_the_lines_that_separate_are_named(triaged, tmp_path):
    (target,) = loading.load(Source(str(write_harness(tmp_path, SPLIT)), "tiled"))
    lines = triaged(target, case_of(target, {"N": 65})).cause.lines
    assert [line.partition(" here: ")[2] for line in lines] == [
        "block = 64 if len(x) <= 64 else 32",
        "for start in range(0, N, BLOCK):",
    ]


def test_a_precision_is_advised_where_it_makes_the_kernel_pass(triaged):
    @fk.target(reference=lambda x: x @ x.T, dtypes=["float32"], **ROWS)
    def gram(x):
        cut = (x.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32).double()
        return (cut @ cut.T).float()

    finding = triaged(gram, case_of(gram, {"M": 2, "N": 2}))
    assert finding.kind == "operands" and 'passes with precision="tf32"' in finding.cause.hint


def test_a_misplaced_epsilon_is_neither_lost_precision_nor_the_shape(triaged):
    def mean_square(x):
        return x.square().mean(1, keepdim=True)

    @fk.target(reference=lambda x: x / (mean_square(x) + 1e-6).sqrt(), dtypes=["float32"], **ROWS)
    def normalise(x):
        return x / (mean_square(x).sqrt() + 1e-6)

    cases = (case_of(normalise, {"M": 1, "N": 1}, seed=seed) for seed in range(200))
    case = next(case for case in cases if verdict_on(normalise, case).violations)
    finding = triaged(normalise, case)
    assert (finding.gate, finding.cause.hint, finding.cause.aspects) == ("CMP-01", "", ("values",))


def test_a_dropped_term_in_half_precision_is_no_narrow_accumulator(triaged):
    @fk.target(reference=lambda x: (x * x).sum(1), dtypes=["bfloat16"], **ROWS)
    def squares(x):
        return x[:, :64].float().square().sum(1).to(x.dtype)

    cases = (case_of(squares, {"M": 1, "N": 65}, seed=seed) for seed in range(200))
    # Where the dropped term is small, a narrow accumulator would account for it.
    case = next(
        case
        for case in cases
        if verdict_on(squares, case).violations
        and not verdict_on(squares, case, precision="accumulator").violations
    )
    assert triaged(squares, case).gate == "CMP-03"


def _with_layout(**layout):
    return lambda case: case.with_layout("x", Layout(**layout))


def _holding(value):
    return lambda case: case.with_values("x", Values(marks=(Mark(value, ((0, 1), (0, 1))),)))


DECLARATIONS = {
    '"x": fk.tensor("M N", contiguous="N")': (lambda x: x.stride(1) != 1, _with_layout(step=(2,))),
    '"x": fk.tensor("M N", contiguous=True)': (
        lambda x: not x.is_contiguous(),
        _with_layout(step=(2,)),
    ),
    '"x": fk.tensor("M N", align=16)': (lambda x: x.data_ptr() % 16, _with_layout(offset=1)),
    '"x": fk.tensor("M N", finite=True)': (lambda x: x.isnan().any(), _holding("nan")),
    '"x": fk.tensor("M N", range=(-1000.0, 1000.0))': (
        lambda x: (x.nan_to_num(0, 0, 0).abs() > 5000).any(),
        _holding("20000.0"),
    ),
    '"M": (1, 8)': (lambda x: not len(x), lambda case: case.with_dims({"M": 0})),
    "": (lambda x: x.shape[1] == 2 or x.stride(1) != 1, _with_layout(step=(2,))),
}


@pytest.mark.parametrize("line", DECLARATIONS)
def test_the_weakest_declaration_that_excludes_the_failure_is_given(triaged, line):
    is_wrong, make_odd = DECLARATIONS[line]
    dims = {"M": (0, 8), "N": (1, 16)}

    @fk.target(reference=lambda x: x + 0, inputs=ROWS["inputs"], dims=dims, dtypes=["float32"])
    def copy(x):
        assert not is_wrong(x)
        return x.clone()

    assert triaged(copy, make_odd(case_of(copy, {"M": 2, "N": 2}))).cause.declaration == line
