import pytest

import fuzzkern as fk
from fuzzkern.model.executor import Effort, ExecResult
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.triage.triager import Suspect, Triager
from tests.support import case_of

WRONG = Violation("CMP-01", "value", "output 0", "wrong", ratio=5.0)


class Executor:
    """Fails past one size when it takes short cuts, and past another when it is final."""

    def __init__(self, quick, final):
        self.limits, self.count, self.confirmed_at = {False: quick, True: final}, 0, []

    def run(self, requests):
        (request,) = requests
        size, final = request.case.dims["T"], request.effort is Effort.CONFIRM
        self.confirmed_at += [size] * final
        fails = size > self.limits[final]
        return [ExecResult(Verdict("judged", (WRONG,) * fails, proof_cost=1e4 * size * fails))]


@pytest.mark.parametrize(
    ("quick", "final", "confirmed_at"),
    [(128, 128, [140]), (128, 1500, [140, 2000]), (1500, 1500, [2000])],
)
def test_a_smaller_case_is_confirmed_first_and_the_suspect_is_not_lost(quick, final, confirmed_at):
    inputs, dims = {"x": fk.tensor("T")}, {"T": (1, 2048)}
    target = fk.target(reference=lambda x: x, inputs=inputs, dims=dims, name="t")(lambda x: x)
    executor = Executor(quick, final)
    triager = Triager("t", "", target.domain, {}, {}, executor, lambda _: None, lambda _: False)
    finding = triager.take(Suspect(case_of(target, {"T": 2000}), WRONG, 1, proof_cost=2e7))
    assert executor.confirmed_at == confirmed_at
    assert (finding.case.dims["T"], triager.unconfirmed) == (confirmed_at[-1], 0)
