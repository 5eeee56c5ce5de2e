"""RES-02 for an architecture that is not the device's."""

import runpy

import pytest

from fuzzkern.crossarch.checks import combined
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.report.text import caveats
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.settings import Limits
from tests.support import ROOT, write_row_sum

PLANTED = ROOT / "tests" / "crossarch" / "planted_tmem.py"
BLACKWELL = Limits(arch="sm_100")


def test_a_timed_search_finds_shrinks_and_exports_too_much_tensor_memory(fuzz, cli, tmp_path):
    progress = fuzz(PLANTED, "work dir", seconds=600, max_findings=1, limits=BLACKWELL)
    (finding,) = progress.findings.values()
    assert (finding.gate, finding.kind, finding.case.dims) == ("RES-02", "tmem", {"N": 129})
    assert "on sm_100, three_products needs 768 columns" in finding.violation.message

    assert not fuzz(PLANTED, "work dir", cases=3).findings
    assert Workdir(tmp_path / "work dir").database().finding(finding.id).status == "open"

    assert "768 columns" in cli("repro", finding.id, "--device", "cpu", code=1)
    cli("export", finding.id, "-o", script := tmp_path / "repro.py", "--device", "cpu")
    with pytest.raises(AssertionError, match="768 columns"):
        runpy.run_path(str(script))


def test_a_launcher_that_cannot_be_emulated_is_no_finding_and_no_pass(fuzz, tmp_path):
    harness = write_row_sum(tmp_path, "if x.is_cuda: torch.cuda.CUDAGraph()")
    progress = fuzz(harness, cases=3, limits=BLACKWELL)
    assert not progress.findings
    assert not progress.targets[0].arch_tested
    assert "3 of 3 cases were not checked for --arch" in "".join(caveats(progress.targets[0]))


def test_a_replay_is_judged_by_what_could_be_compiled():
    unrunnable, fits = Verdict("invalid", note="Gluon"), {"gap": "", "launches": 1}
    assert combined(unrunnable, [fits], {}).outcome == "judged"
    assert combined(Verdict("judged"), [fits, {"gap": "no driver"}], {}).outcome == "invalid"
    failure = Violation("RES-02", "compile", "k", "does not compile", "k")
    fails = [{**fits, "violation": vars(failure)}]
    assert combined(unrunnable, fails, {}).violations == (failure,)
    assert not combined(unrunnable, fails, {"RES-02:compile": "Hopper only"}).violations
    raises = Verdict("judged", (Violation("RUN-01", "exception", "", "no power of 2"),))
    assert combined(raises, fails, {}) == raises
