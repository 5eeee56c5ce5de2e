"""The pytest plugin, `fk.fuzz` and `init`, as a user's project meets them."""

import os
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest

import fuzzkern as fk
from fuzzkern.harness.sources import resolve
from fuzzkern.store.sharing import claimed
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.settings import Settings
from tests.support import ROOT, write_harness, write_row_sum
from tests.warm_cli import reusing

PROJECT = {
    "pytest.toml": "[pytest]\nfuzzkern_cases = 40\nfuzzkern_seed = 1\nfuzzkern_device = 'cpu'\n",
    "conftest.py": "WIDEST = 64\n",
    "suite/__init__.py": "",
    "suite/helpers.py": """
        import fuzzkern as fk
        from conftest import WIDEST

        def doubling(**options):
            inputs, dims = {"x": fk.tensor("N")}, {"N": (1, WIDEST)}
            return fk.target(reference=lambda x: 2 * x, inputs=inputs, dims=dims, **options)

        @doubling()
        def elsewhere(x):
            return x + x

        @doubling()
        def merely_imported(x):
            return x
    """,
    "suite/test_kernels.py": """
        import pytest
        import fuzzkern as fk
        from .helpers import doubling, merely_imported, elsewhere as test_imported

        @fk.target(reference=lambda x: -x, inputs={"x": fk.tensor("4")})
        def defined(x):
            return 0 - x

        alias = defined

        @fk.target(reference=lambda x: -x, inputs={"x": fk.tensor("4")})
        def _private(x):
            return x

        @doubling()
        def test_wrong(x):
            return 2 * x if len(x) < 9 else x.clone()

        @doubling(rejects=ValueError)
        @pytest.mark.fuzzkern(cases=7)
        def test_refuses(x):
            raise ValueError("no")

        @pytest.mark.skip(reason="no such card")
        @doubling()
        def test_skipped(x):
            return x

        class TestInside:
            @doubling()
            def test_method(x):
                return x + x
    """,
}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "suite").mkdir()
    for name, text in PROJECT.items():
        (tmp_path / name).write_text(textwrap.dedent(text))
    return tmp_path


def run_pytest(folder, *arguments, python=()):
    search = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": search, "FUZZKERN_WORKDIR": ""}
    command = [sys.executable, *python, "-m", "pytest", "-p", "fuzzkern.pytest_plugin", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_project_from_collection_to_the_minimised_case(project):
    done = run_pytest(project, "--junitxml=results.xml")
    cases = ElementTree.parse(project / "results.xml").iter("testcase")
    told = {
        case.get("name"): "".join(f"{part.tag}: {part.text}" for part in case) for case in cases
    }
    assert (told.pop("defined"), told.pop("test_imported")) == ("", ""), done.stdout
    assert "CMP-03:value  N=9 float32" in told.pop("test_wrong")
    assert "NOT TESTED: 7 of 7 cases were rejected" in told.pop("test_refuses")
    assert "no name at the top level" in told.pop("test_method")
    assert told.pop("test_skipped").startswith("skipped")
    assert not told
    assert [finding.target for finding in Workdir(project / "crashes").database().findings()] == [
        "test_wrong"
    ]


def test_collecting_can_be_narrowed_and_imports_no_engine(project):
    options = ("--collect-only", "-qs", "--fuzzkern-collect=named")
    done = run_pytest(project, *options, python=("-X", "importtime"))
    assert "::test_wrong" in done.stdout
    assert "::defined" not in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "triton", "numpy", "sqlite_utils"}


def test_a_stored_finding_fails_a_run_too_short_to_find_it_until_it_is_ignored(zygote, tmp_path):
    harness = write_row_sum(tmp_path, "if N > 1024: y = x[:, :1024].float().sum(-1)")
    workdir = tmp_path / "workdir"

    def fuzz(cases):
        return fk.api.fuzz_from(zygote, resolve(str(harness)), Settings(1, cases=cases), workdir)

    assert fuzz(1).passed
    (finding,) = fuzz(150).findings
    with pytest.raises(AssertionError, match="M=1 N=1025"):
        fuzz(1).check()
    Workdir(workdir).database(create=True).mark(finding.id, "ignored")
    assert fuzz(1).passed


def test_the_starter_harness_is_clean_and_never_overwrites(zygote, tmp_path):
    command = [sys.executable, "-m", "fuzzkern", "init", harness := tmp_path / "new" / "my.py"]
    subprocess.run(command, check=True, cwd=ROOT)
    with reusing(zygote):
        outcome = fk.fuzz(harness, cases=60, seed=1, device="cpu", workdir=tmp_path / "workdir")
    assert outcome.passed, str(outcome)
    assert outcome.statistics.kernels == {"scale_kernel": "interpreter"}
    harness.write_text("mine")
    assert subprocess.run(command, cwd=ROOT).returncode == 2
    assert harness.read_text() == "mine"


def test_a_script_that_fuzzes_itself_on_import_is_told_why_it_cannot(fuzz, tmp_path):
    # With no valid budget, so that workers could not start workers even if the guard failed.
    with pytest.raises(fk.HarnessError, match="__main__"):
        fuzz(write_harness(tmp_path, "fk.fuzz(__file__, seconds=0)"), cases=1)


def test_a_harness_cannot_start_fuzzkern_through_another_program(fuzz, tmp_path):
    # On another target, so that nothing would recur even if the guard failed.
    command = [sys.executable, "-m", "fuzzkern", "targets", "--target", "demo_softmax"]
    source = f"import subprocess\nraise ValueError(subprocess.run({command}, stderr=-1).stderr)"
    with pytest.raises(fk.HarnessError, match="from one of its own workers"):
        fuzz(write_harness(tmp_path, source), cases=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"seconds": 0}, "seconds must be a positive number"),
        ({"seconds": float("nan")}, "seconds must be"),
        ({"cases": 1.5}, "cases must be a positive whole number"),
        ({"arch": "sm100"}, "did you mean 'sm_100'"),
        ({}, "no name at the top level"),
    ],
)
def test_wrong_calls_are_refused_at_once(arguments, cause):
    local = fk.target(reference=lambda x: x, inputs={"x": fk.tensor("4")}, name="f")(lambda x: x)
    with pytest.raises(fk.UsageError, match=cause):
        fk.fuzz(local, **arguments)


def test_short_runs_share_a_workdir_with_each_other_but_not_with_a_run(tmp_path):
    workdir = Workdir(tmp_path)
    with claimed(workdir, "one"), claimed(workdir, "other"):
        locking = workdir.locked()
        with pytest.raises(fk.UsageError, match="another fuzzkern"):
            locking.__enter__()
    with workdir.locked(), pytest.raises(fk.UsageError, match="another fuzzkern"):
        claimed(workdir, "one").__enter__()
