"""Locks, signals, limits and hangs that are no kernel's fault."""

import resource
import signal
import sqlite3

import pytest

import fuzzkern as fk
from fuzzkern.campaign import store_writer
from fuzzkern.campaign.campaign import Campaign
from fuzzkern.harness.sources import resolve
from fuzzkern.report.text import caveats
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers import processes, restarts
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.launcher import MachineTrouble
from fuzzkern.workers.settings import Limits, Settings
from tests.support import write_harness, write_row_sum

KILLER = """
def kill_from_outside(how, times):
    \"\"\"Has another process send the signal, the first so many times that it is called.\"\"\"
    with open(__file__ + ".kills", "a") as kills:
        if kills.tell() >= times:
            return
        kills.write("x")
    __import__("subprocess").run(f"kill -{how} {os.getpid()}", shell=True)
    __import__("time").sleep(60)
"""
HANGING = """
    def slow_reference(x):
        while {condition}:
            __import__("time").sleep(0.05)
        return x * 2
    @fk.target(reference=slow_reference, inputs={{"x": fk.tensor("N")}}, dims={{"N": (1, 64)}})
    def double(x): return x + x
"""


def campaign_of(zygote, harness, folder, **settings):
    targets = describe_all(zygote, resolve(str(harness)))
    return Campaign(targets, Settings(**settings), Workdir(folder))


def with_killer(harness, at_import=""):
    harness.write_text(f"{harness.read_text()}{KILLER}\n{at_import}\n")
    return harness


def locked(folder):
    connection = sqlite3.connect(folder / "fuzzkern.db", isolation_level=None)
    connection.execute("BEGIN EXCLUSIVE")
    return connection


def test_a_run_waits_for_a_locked_database_and_loses_nothing(zygote, tmp_path, monkeypatch):
    monkeypatch.setattr(store_writer, "_QUIET_LOCK_SECONDS", 0.0)
    run = campaign_of(zygote, write_row_sum(tmp_path, "if N > 9: y = -y"), tmp_path, cases=30)
    other, looks = locked(tmp_path), []

    def watch(progress):
        if other.in_transaction and not progress.searching:
            assert not progress.findings
            looks.append(None)
            if len(looks) == 20:
                other.commit()

    progress = run.run(watch)
    assert "another program holds" in progress.warnings[0] and "free" in progress.warnings[1]
    database = Workdir(tmp_path).database()
    assert {f.id: f.hits for f in database.findings()} == {
        f.id: f.hits for f in progress.findings.values()
    }
    assert len(progress.findings) == 1 and database.evidenced().keys() == progress.findings.keys()
    assert database.statistics()["row_sum"].counts["cases"] == 30


def test_a_run_that_is_stopped_while_locked_out_keeps_its_findings_case(zygote, tmp_path):
    run = campaign_of(zygote, write_row_sum(tmp_path, "if N > 9: y = -y"), tmp_path, cases=5)
    other = locked(tmp_path)
    with pytest.raises(fk.UsageError, match="another program held"):
        run.run(lambda progress: progress.searching or run.interrupt(60))
    other.close()
    assert any("could not be stored" in warning for warning in run.progress.warnings)
    assert 10 in [case.dims["N"] for case in Workdir(tmp_path).corpus("row_sum")[0]]


def test_a_kernel_may_print_more_than_a_file_can_take(fuzz, tmp_path):
    body = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        print("x" * 400_000)
    """
    harness, before = write_row_sum(tmp_path, body), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, before[1]))
    try:
        progress = fuzz(harness, cases=20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (progress.findings, progress.targets[0].counts["judged"]) == ({}, 20)
    assert (tmp_path / "workdir" / "logs" / "row_sum.search0.log").read_text().endswith("x\n")


@pytest.mark.parametrize("how", ["TERM", "KILL"])
def test_workers_killed_as_they_start_are_restarted(fuzz, tmp_path, monkeypatch, how):
    monkeypatch.setattr(restarts, "_LONGEST_DELAY", 0.01)
    harness = with_killer(write_row_sum(tmp_path), f"kill_from_outside({how!r}, 12)")
    assert fuzz(harness, cases=5).targets[0].counts["judged"] == 5


def test_kills_that_never_end_are_the_machines_fault(fuzz, tmp_path, monkeypatch):
    monkeypatch.setattr(restarts, "_PATIENCE_SECONDS", 0.2)
    with pytest.raises(MachineTrouble, match="SIGTERM"):
        fuzz(with_killer(write_row_sum(tmp_path), "kill_from_outside('TERM', 10**6)"), cases=5)


@pytest.mark.parametrize("how", ["TERM", "KILL", "INT"])
def test_a_case_whose_worker_is_killed_is_run_again(fuzz, tmp_path, how):
    harness = with_killer(write_row_sum(tmp_path, f"if N != 64: kill_from_outside({how!r}, 4)"))
    progress = fuzz(harness, cases=20)
    (statistics,) = progress.targets
    counts = [statistics.counts[name] for name in ("killed", "judged", "unconfirmed")]
    assert (progress.findings, counts) == ({}, [4, 20, 0])
    assert f"SIG{how}" in "".join(caveats(statistics))


def test_a_case_that_is_killed_every_time_is_neither_a_finding_nor_a_pass(
    fuzz, tmp_path, monkeypatch
):
    monkeypatch.setattr(restarts, "_LONGEST_DELAY", 0.01)
    monkeypatch.setattr(restarts, "_PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr("fuzzkern.campaign.devices._RETRY_SECONDS", 0.0)
    body = "if (M, N) == (64, 64) and x.dtype == torch.float32: kill_from_outside('KILL', 10**6)"
    progress = fuzz(with_killer(write_row_sum(tmp_path, body)), cases=5, guided=False)
    assert not progress.findings and not progress.targets[0].tested


def test_a_kernel_that_signals_itself_is_a_finding(fuzz, tmp_path):
    body = f"if N == 64: os.kill(os.getpid(), {int(signal.SIGKILL)})"
    (finding,) = fuzz(write_row_sum(tmp_path, body), cases=1, shrink_seconds=0).findings.values()
    assert (finding.gate, finding.kind) == ("RUN-01", "signal")


def test_the_least_served_target_goes_first(zygote, tmp_path):
    text = "neg = fk.target(reference=lambda x: -x, inputs={'x': fk.tensor('4')}, name='neg')"
    write_harness(tmp_path, text + "(lambda x: 0 - x)", "other.py")
    write_row_sum(tmp_path)
    targets, served = describe_all(zygote, resolve(str(tmp_path))), []
    for _ in range(2):
        run = Campaign(targets, Settings(), Workdir(tmp_path))
        progress = run.run(
            lambda now, run=run: any(t.counts["cases"] for t in now.targets) and run.interrupt()
        )
        served += [target.target for target in progress.targets if target.counts["cases"]]
    assert sorted(served) == ["neg", "row_sum"]


def test_a_reference_that_hangs_at_once_is_named_within_the_limit(zygote, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_LAST_REFERENCE_SECONDS", 1.0)
    monkeypatch.setattr("fuzzkern.workers.catalogue.Limits", lambda: Limits(timeout=1.0))
    harness = write_harness(tmp_path, HANGING.format(condition="True"))
    with pytest.raises(fk.HarnessError, match=r"within 2 s, at .*harness.py:\d in slow_reference"):
        describe_all(zygote, resolve(str(harness)), seconds=2)


def test_a_reference_that_hangs_later_is_named_and_is_no_pass(zygote, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_LAST_REFERENCE_SECONDS", 2.0)
    hangs = "len(x) == 2 and not open(__file__ + '.hung', 'w').close()"
    harness = write_harness(tmp_path, HANGING.format(condition=hangs))
    run = campaign_of(zygote, harness, tmp_path, limits=Limits(timeout=2.0))
    progress = run.run(lambda _: (tmp_path / "harness.py.hung").exists() and run.interrupt(60))
    (statistics,) = progress.targets
    assert statistics.mostly_judged and not statistics.tested and not progress.findings
    said = "\n".join(caveats(statistics))
    assert "NOT TESTED" in said and "in slow_reference, with the dims {'N': 2}" in said


def test_a_dim_that_is_always_too_large_names_the_limit(fuzz, tmp_path):
    text = """
        @fk.target(reference=lambda x: -x, inputs={"x": fk.tensor("N")}, dims={"N": (10**9, 2**32)})
        def negate(x): return 0 - x
    """
    with pytest.raises(fk.HarnessError, match=r"N=1000000000 .* the limit is 16,842,752"):
        fuzz(write_harness(tmp_path, text), cases=1)


def test_code_that_a_kernel_keeps_loading_is_no_leak(zygote, tmp_path, monkeypatch):
    """Each import stands for a newly compiled kernel."""
    monkeypatch.setattr(processes, "_WEAR_SECONDS", 0.05)
    (tmp_path / "library.py").write_text("CODE = b'x' * 2**20")
    body = """
        import sys, library
        globals().setdefault("loaded", []).append(sys.modules.pop("library"))
        __import__("time").sleep(0.003)
    """
    harness = write_row_sum(tmp_path, body)
    harness.write_text(harness.read_text().replace("(1, 4096)", "(1, 64)"))
    run = campaign_of(zygote, harness, tmp_path, seconds=100, limits=Limits(memory=2**27))

    def watch(progress):
        if any(t.counts["reloaded"] or t.counts["recycled"] for t in progress.targets):
            run.interrupt()

    (statistics,) = run.run(watch).targets
    assert statistics.counts["reloaded"] and not statistics.counts["recycled"]
    assert not statistics.counts["crashes"] and not list(caveats(statistics))


@pytest.mark.parametrize(
    ("message", "blamed"),
    [("a bug", fk.InternalError), ("CUDA error: device is busy or unavailable", MachineTrouble)],
)
def test_a_failure_before_the_search_is_not_the_harnesses(fuzz, tmp_path, message, blamed):
    text = f"""
        from fuzzkern.backends import triton
        def self_test(): raise RuntimeError({message!r})
        triton.self_test = self_test
    """
    with pytest.raises(blamed, match=message):
        fuzz(write_harness(tmp_path, text), cases=1)
