"""Steps that an audit can do without are given up if they take too long, and it says so."""

import pytest

from fuzzkern.audit.pair_executor import PairExecutor
from tests.audit.pairs import candidate, reference

SIZES = "rows, n = 512, 256\ndef get_inputs(): return [torch.randn(rows, n)]\n"
# The worker's clock stands still, as it does for a compiler.
COMPILES_FOR_EVER = """
    import time, triton
    from fuzzkern.runtime.timing import untimed
    if {}:
        untimed(time.sleep)(600)
    return x + 1
"""


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    within = PairExecutor.within

    def briefly(executor, seconds):
        return within(executor, seconds if seconds > 1e3 else 2 - executor.limits.timeout)

    monkeypatch.setattr(PairExecutor, "within", briefly)


def test_a_kernel_that_compiles_only_at_tiny_sizes_is_judged_at_those(audit):
    slow = candidate(COMPILES_FOR_EVER.format("x.numel() > 2**13"))
    result = audit(reference("return x + 1", SIZES), slow)
    assert result.verdict == "pass", result.reason
    assert result.reduced["rows"] * result.reduced["n"] <= 2**11
    assert result.declared["reason"] == "it took over 2 s"
    assert any(note.startswith("the sizes are tiny") for note in result.notes)
