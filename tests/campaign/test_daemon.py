"""What a run withstands when nobody is watching."""

import contextlib
import json
import os
import signal
import time

import psutil
import pytest

import fuzzkern as fk
from fuzzkern.campaign import campaign, devices
from fuzzkern.campaign.campaign import Campaign
from fuzzkern.campaign.corpus import cover
from fuzzkern.harness.sources import resolve
from fuzzkern.model.case import Case
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.cache import trim_cache
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.settings import Caps, Limits, Settings
from fuzzkern.workers.zygotes import start_zygote
from tests.support import write_harness, write_row_sum

NEGATE = "neg = fk.target(reference=lambda x: -x, inputs={'x': fk.tensor('4')}, name='neg')"
NEGATE += "(lambda x: 0 - x)"
SICK_DEVICE = """
    import os, torch
    def breaks(operator):
        def call(*args, **kwargs):
            if os.path.exists(os.environ["SICK"]):
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            return operator(*args, **kwargs)
        return call
    torch.Tensor.flip = breaks(torch.Tensor.flip)
"""


def run_until(done, zygote, harness, tmp_path, **settings):
    """Stops once `done(progress)`; the time limit is only for a test that fails."""
    targets = describe_all(zygote, resolve(str(harness)))
    run = Campaign(targets, Settings(seconds=200, **settings), Workdir(tmp_path))
    return run.run(lambda progress: progress.targets and done(progress) and run.interrupt())


def test_a_leaking_worker_is_replaced_and_no_case_is_blamed(zygote, tmp_path, monkeypatch):
    monkeypatch.setattr("fuzzkern.workers.processes._WEAR_SECONDS", 0.2)
    harness = write_row_sum(tmp_path, "globals().setdefault('kept', []).append(b'x' * 2**21)")

    def done(progress):
        return progress.targets[0].counts["recycled"]

    progress = run_until(done, zygote, harness, tmp_path, limits=Limits(memory=2**29))
    assert done(progress) and not progress.findings
    assert not progress.targets[0].counts["crashes"]


def test_a_run_outlives_the_killing_of_every_process_it_started(tmp_path):
    others, killed_at = set(psutil.Process().children(recursive=True)), []

    def done(progress):
        cases = progress.targets[0].counts["cases"]
        if cases and not killed_at:
            killed_at.append(cases)
            for process in set(psutil.Process().children(recursive=True)) - others:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        return progress.targets[0].counts["crashes"] and cases > killed_at[0] + 600

    with start_zygote("cpu") as zygote:
        progress = run_until(done, zygote, write_row_sum(tmp_path), tmp_path)
    assert done(progress) and not progress.findings


def test_a_sick_device_gives_no_finding_and_is_used_again_once_well(tmp_path, monkeypatch):
    """The operator that breaks is used by the kernel and by the canary."""
    (tmp_path / "site").mkdir()
    write_harness(tmp_path / "site", SICK_DEVICE, "sitecustomize.py")
    monkeypatch.setenv("SICK", str(sick := tmp_path / "sick"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), *os.sys.path]))
    monkeypatch.setattr(devices, "_RETRY_SECONDS", 0.1)
    harness = write_row_sum(tmp_path, "y = y.flip(0).flip(0)")

    def done(progress):
        if progress.trouble:
            sick.unlink(missing_ok=True)
        return "cpu is back in use" in progress.warnings

    with start_zygote("cpu") as zygote:
        sick.touch()
        progress = run_until(done, zygote, harness, tmp_path)
        assert done(progress) and "uncorrectable ECC" in progress.warnings[0]
        sick.touch()
        monkeypatch.setattr(campaign, "_TROUBLE_SECONDS", (0.0, 0.0))
        assert "ECC" in run_until(lambda _: False, zygote, harness, tmp_path).trouble
    assert not Workdir(tmp_path).database().findings()


def test_a_harness_that_breaks_on_the_way_costs_only_itself(zygote, tmp_path):
    harness = write_row_sum(tmp_path, "open(__file__, 'w').write('syntax error'); os._exit(0)")
    # With a thread, each worker imports it anew, even if a busy machine makes the import slow.
    with open(harness, "a") as file:
        file.write("\nimport threading\n")
        file.write("threading.Thread(target=threading.Event().wait, daemon=True).start()\n")
    write_harness(tmp_path, NEGATE, "other.py")
    targets = describe_all(zygote, resolve(str(tmp_path)))
    run = Campaign(targets, Settings(cases=20), Workdir(tmp_path))
    with pytest.raises(fk.HarnessError, match="SyntaxError"):
        run.run()
    assert {t.target: t.counts["judged"] for t in run.progress.targets}["neg"] == 20


def test_pruning_keeps_the_coverage_and_what_a_person_added(fuzz, tmp_path):
    harness = write_row_sum(tmp_path, "if str(N) == '2718': y = y + 0")
    workdir = Workdir(tmp_path / "workdir")
    for size in (*range(2, 22), 2718):
        workdir.add_to_corpus("row_sum", Case({"M": 1, "N": size}, "float32").dumps())
    workdir.add_to_corpus("row_sum", misfit := Case({"Q": 1}, "float32").dumps())
    mine = workdir.path / "corpus" / "row_sum" / "mine.json"
    mine.write_text(json.dumps({"dims": {"M": 1, "N": 30}, "dtype": "float32"}))
    features = [fuzz(harness, cases=25).targets[0].features for _ in range(2)]
    kept, _ = workdir.corpus("row_sum")
    assert len(kept) < 8 and mine.exists() and features[1] >= features[0]
    assert any(case.dims.get("N") == 2718 for case in kept)
    assert misfit in [case.dumps() for case in kept]


def test_a_cover_drops_what_later_entries_subsume():
    assert cover({"a": "12", "b": "23", "long": "1234", "c": "45", "longer": "45"}) == {"long", "c"}


def test_logs_and_cache_are_capped_and_an_overgrown_workdir_ends_the_run(
    fuzz, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    logs, cache = tmp_path / "workdir" / "logs", tmp_path / "fuzzkern" / "triton"
    for age in range(3):
        for file in (logs / f"old{age}.replay.log", cache / f"entry{age}" / "kernel.cubin"):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(bytes(1000))
            for path in (file, file.parent):
                os.utime(path, (0, time.time() - 100 * (age + 1)))
    trim_cache(2500)
    assert sorted(path.name for path in cache.glob("*/")) == ["entry0", "entry1"]
    with pytest.raises(fk.UsageError, match="--disk-gb"):
        fuzz(write_row_sum(tmp_path), seconds=200, caps=Caps(logs=1500, workdir=10_000))
    assert [path.name for path in logs.glob("old*")] == ["old0.replay.log"]


def test_an_oversized_corpus_entry_is_refused_without_being_run(fuzz, tmp_path):
    text = """
        @fk.target(reference=lambda x: -x, inputs={"x": fk.tensor("N")}, dims={"N": (1, 2**40)})
        def negate(x): return 0 - x
    """
    (corpus := tmp_path / "workdir" / "corpus" / "negate").mkdir(parents=True)
    (corpus / "huge.json").write_text(json.dumps({"dims": {"N": 2**39}, "dtype": "float32"}))
    (corpus / "long.json").write_text(" " * 2**17)
    (corpus / "nested.json").write_text("[" * 50_000)
    os.mkfifo(corpus / "pipe.json")
    warnings = fuzz(write_harness(tmp_path, text), cases=2).warnings
    causes = ("elements, and the limit", "bytes, and the limit", "nested", "not a plain file")
    assert [cause in said for cause, said in zip(causes, warnings, strict=True)] == [True] * 4
