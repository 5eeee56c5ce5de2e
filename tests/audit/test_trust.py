"""The audit attributes and confirms as a run does, and its own failures are nobody else's."""

import json
from dataclasses import replace

import pytest

from fuzzkern.audit.auditor import Options
from fuzzkern.audit.batch import audit_all
from fuzzkern.audit.files import Pair
from fuzzkern.audit.result import Result
from fuzzkern.workers.settings import Limits
from tests.audit.pairs import ROWS, candidate, found, reference

LONG_ROWS = "def get_inputs(): return [torch.rand(2, 8192)]\n"
HALF_ACCUMULATOR = """
    if x.dtype != torch.float16:
        return x.abs().sum(1)
    return torch.from_numpy(x.abs().numpy().cumsum(1)[:, -1].copy())
"""
BREAKS = """
import fuzzkern.audit.session, importlib
def fail(*args, **kwargs): raise KeyError("planted")
setattr(importlib.import_module("fuzzkern.{}"), "{}", fail)
"""
"""In the reference's file, which loads before the audit watches for patches."""


@pytest.mark.parametrize(
    ("ours", "theirs", "sizes", "gate"),
    [
        ("return x.abs().sum(1)", HALF_ACCUMULATOR, LONG_ROWS, "PRC-02:accumulator"),
        ("return x.sum(1)", "return x[:, :16].sum(1)", ROWS, "CMP-03:value"),
        ("return x.expm1()", "return x.exp() - 1", LONG_ROWS, "CMP-01:value"),
    ],
    ids=["a half accumulator", "a tile of 16", "long rows and no sum"],
)
def test_a_finding_gets_the_gate_that_a_run_gives(audit, ours, theirs, sizes, gate):
    result = audit(reference(ours, sizes), candidate(theirs))
    assert [f"{finding['gate']}:{finding['kind']}" for finding in result.findings][:1] == [gate]


def test_each_finding_is_confirmed_in_a_worker_of_its_own_on_a_gpu_too(on_cpu, workdir, tmp_path):
    forward = f"""
        print(os.getpid(), file=open({str(tmp_path / "pids")!r}, "a"))
        return (x.clamp_(min=0) + 1).double()
    """
    as_on_a_gpu = replace(on_cpu, environment=on_cpu.environment | {"gpu": "any"})
    pair = Pair("pair", reference(), candidate(forward))
    (result,) = audit_all([pair], as_on_a_gpu, Options(seconds=1e-3), workdir)
    assert len(result.findings) > 1
    assert len(set((tmp_path / "pids").read_text().split())) > len(result.findings)


@pytest.mark.parametrize(
    ("module", "name", "has_case"),
    [
        ("synth.draws", "describe_inputs", False),
        ("synth.matching", "_by_values", False),
        ("synth.reference", "tree_unflatten", True),
        ("audit.candidate", "load_state", True),
        ("audit.candidate", "finished_outputs", True),
        ("executors.examine", "_exercised", True),
        ("audit.loose", "_gap", False),
    ],
)
def test_a_failure_of_ours_is_no_pass_and_blames_no_file(audit, workdir, module, name, has_case):
    parts = {"forward": "return x * self.w", "init": "self.w = nn.Parameter(torch.randn(1))"}
    result = audit(reference(before=BREAKS.format(module, name), **parts), candidate(**parts))
    assert (result.verdict, result.findings) == ("no verdict", [])
    assert "planted" in result.internal_error["detail"] and "fuzzkern itself" in result.reason
    kept = [json.loads(path.read_text()) for path in workdir.path.glob("corpus/*/*")]
    assert kept == [result.internal_error["case"]] * has_case


def test_the_command_exits_with_70_after_a_failure_of_ours(cli, tmp_path):
    paths = tmp_path / "reference.py", tmp_path / "candidate.py"
    paths[0].write_text(reference(before=BREAKS.format("audit.candidate", "load_state")))
    paths[1].write_text(candidate())
    result = cli.json("audit", *paths, "--device", "cpu", code=70)
    assert result["internal_error"]["case"]["dims"] == {"rows": 8, "width": 32}


@pytest.mark.parametrize(("times", "verdict"), [(1, "pass"), (2, "no verdict")])
def test_suspects_that_do_not_fail_again_are_told_and_kept(
    audit, workdir, tmp_path, times, verdict
):
    forward = f"""
        if x.isnan().any() or x.dtype != torch.float32:
            mark = {str(tmp_path)!r} + f"/{{x.dtype == torch.float32 or {times} == 1}}"
            if not os.path.exists(mark):
                open(mark, "w").close()
                return x.relu().double()
        return x.relu()
    """
    result = audit(reference(), candidate(forward))
    assert (result.verdict, result.findings) == (verdict, [])
    assert "did not fail again" in f"{result.reason} {result.notes}"
    assert len(list(workdir.path.glob("corpus/*/*"))) == times


def test_a_failure_that_needs_earlier_calls_is_found_with_them(audit):
    forward = "widths.add(x.shape[1])\nreturn x.relu() + (len(widths) > 1)"
    result = audit(reference(), candidate(forward, before="widths = set()"))
    assert found(result) == {"ORD-02:history generalise"}


def test_a_reference_that_outlasts_a_limit_is_not_broken(audit):
    result = audit(reference("threading.Event().wait()"), candidate(), limits=Limits(timeout=1))
    assert result.verdict == "no verdict" and "did not return" in result.reason


@pytest.mark.parametrize("forward", ["return x.nothing", "return 'text'"])
def test_a_reference_that_is_wrong_is_still_broken(audit, forward):
    assert audit(reference(forward), candidate()).verdict == "broken"


def test_a_candidate_with_the_wrong_signature_is_still_to_blame(audit):
    assert "RUN-01:exception declared" in found(audit(reference(), candidate(inputs="x, y")))


def test_a_result_from_an_older_journal_is_read():
    older = Result("pair", "pass").to_json()
    del older["internal_error"]
    assert Result.from_json(older) == Result("pair", "pass")
