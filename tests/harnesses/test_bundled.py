import json
import os
import shutil
import subprocess
import sys
import sysconfig

from tests.support import ROOT


def test_the_demo_shows_one_finding(fuzz):
    (finding,) = fuzz("demo_softmax", cases=60).findings.values()
    assert (finding.gate, finding.case.dims) == ("CMP-03", {"M": 1, "N": 3})


def test_glr_bwd_is_clean(fuzz):
    progress = fuzz("glr_bwd", cases=60)
    assert not progress.findings
    assert progress.targets[0].tested


def test_the_installed_package_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.rmtree(source)
    shipped = {path.relative_to(site) for path in site.glob("fuzzkern/**/*.py")}
    assert {path.relative_to(ROOT) for path in ROOT.glob("fuzzkern/**/*.py")} <= shipped

    def python(*arguments):
        # Without site.py, so that an editable install of the checkout cannot fill a gap.
        path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
        command, environment = (
            [sys.executable, "-S", *arguments],
            {**os.environ, "PYTHONPATH": path},
        )
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python("-m", "fuzzkern", "run", "--target", "glr_bwd", "--cases", "2", "--device", "cpu")
    assert (
        json.loads(python("-m", "fuzzkern", "status", "--json"))["targets"]["glr_bwd"]["judged"]
        == 2
    )
    seeds = "from fuzzkern.fuzzer.seeds import *; print(len(seed_cases(Source('glr_bwd'))))"
    assert int(python("-c", seeds)) > 0
