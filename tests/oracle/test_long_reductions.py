"""ORD-01 is credited only to a case on which it could fail."""

import pytest

import fuzzkern as fk
from fuzzkern.oracle.exercised import tally
from tests.support import case_of, verdict_on


@pytest.mark.parametrize(
    ("function", "rows", "columns", "credited"),
    [
        (lambda x: x * 2, 2, 512, False),
        (lambda x: x.sum(-1), 2, 127, False),
        (lambda x: x.sum(-1), 512, 2, False),
        (lambda x: x.sum(-1), 2, 128, True),
        (lambda x: x.float().softmax(-1), 2, 128, True),
    ],
)
def test_it_takes_a_long_reduction(function, rows, columns, credited):
    declare = fk.target(
        reference=function, inputs={"x": fk.tensor("M N")}, dims={"M": (1, 512), "N": (1, 512)}
    )
    target = declare(function)
    case = case_of(target, {"M": rows, "N": columns})
    counters = tally(case, target.domain, verdict_on(target, case))
    assert "CMP-01" in counters
    assert ("ORD-01" in counters) == credited
