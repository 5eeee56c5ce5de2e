"""Sizes that the search never draws are run, and their findings work like any other."""

import json
import subprocess
import sys

from fuzzkern.report.text import caveats
from fuzzkern.workers.settings import Limits
from tests.campaign.test_daemon import run_until
from tests.support import ROOT, write_harness

HEAD = """
    @fk.target(reference=lambda w: w[:, :2] * 2, inputs={{"w": fk.tensor("V H")}},
               dims={{"V": [8, 8200], "H": [4, 2100]}}, dtypes=["float16"])
    def head(w):
        y, is_large = w[:, :2] * 2, w.numel() > 2**24
        {body}
        return y
"""


def summary(progress):
    return "\n".join(caveats(progress.targets[0]))


def test_a_wrong_last_row_at_a_product_of_listed_dims_goes_the_whole_way(cli, tmp_path):
    harness = write_harness(tmp_path, HEAD.format(body="y[-1] += is_large"))
    cli("run", "--target", harness, "--cases", 5, "--seed", 1, code=1)
    (finding,) = cli.json("findings")
    assert (finding["dims"], finding["severity"]) == ({"V": 8200, "H": 2100}, "critical")
    assert "in the whole [8200, 2], at [8199, " in cli("show", finding["id"])
    cli("repro", finding["id"], code=1)
    script, alone = tmp_path / "script.py", tmp_path / "alone.py"
    cli("export", finding["id"], "-o", script)
    cli("export", finding["id"], "-o", alone, "--standalone")
    assert max(script.stat().st_size, alone.stat().st_size) < 2**14
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=ROOT)
    assert "AssertionError: CMP-01:value" in done.stderr
    write_harness(tmp_path, HEAD.format(body="pass"))
    assert [seen["status"] for seen in cli.json("recheck")] == ["fixed"]


def test_an_endless_run_has_large_cases_and_a_sound_kernel_is_quiet(zygote, tmp_path):
    def done(progress):
        return progress.targets and progress.targets[0].counts["large"]

    progress = run_until(done, zygote, write_harness(tmp_path, HEAD.format(body="pass")), tmp_path)
    assert done(progress) and progress.targets[0].tested
    assert not progress.findings and "V=8200" not in summary(progress)


def test_a_kernel_that_passes_the_cap_or_the_timeout_at_a_large_size_is_no_finding(fuzz, tmp_path):
    limits = Limits(timeout=1.0, large=2**28)
    for body, option in (
        ("is_large and [bytearray(b'x') * 2**24 for _ in range(40)]", "--large-gb"),
        ("__import__('time').sleep(60 * is_large)", "--timeout"),
    ):
        harness = write_harness(tmp_path, HEAD.format(body=body), f"{option[2:7]}.py")
        progress = fuzz(harness, cases=3, limits=limits)
        assert not progress.findings and not progress.targets[0].tested
        assert "V=8200 H=2100 cannot be exercised: on a large case" in summary(progress)
        assert f"{option} raises that limit" in summary(progress)


def test_a_stated_memory_limit_on_a_cpu_holds_for_large_cases_too(cli, tmp_path):
    harness = write_harness(tmp_path, HEAD.format(body="pass").replace("8200", "2**20"))
    options = "--cases", 3, "--memory-gb", 1, "--device", "cpu"
    said = cli("run", "--target", harness, *options, code=3)
    assert "V=1048576 H=2100 cannot be exercised: it needs 4.1 GB, and the cap is 1 GB" in said


def test_a_seed_of_any_size_is_run(fuzz, tmp_path):
    text = HEAD.format(body="y[0] += len(w) == 9001 and is_large").replace(
        "[8, 8200]", "(1, 2**20)"
    )
    seeds = {"head": [{"dims": {"V": 9001, "H": 2100}, "dtype": "float16"}]}
    (tmp_path / "harness.seeds.json").write_text(json.dumps(seeds))
    progress = fuzz(write_harness(tmp_path, text), cases=2, shrink_seconds=0.01)
    assert [found.original.dims["V"] for found in progress.findings.values()] == [9001]
    assert not progress.warnings
