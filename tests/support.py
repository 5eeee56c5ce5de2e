"""Helpers that tests share."""

import json
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.model.case import Case
from fuzzkern.model.executor import ExecRequest, verdict_of

ROOT = Path(__file__).resolve().parent.parent
ROW_SUM = """
@fk.target(reference=lambda x: x.sum(-1), inputs={{"x": fk.tensor("M N")}},
           dims={{"M": (1, 64), "N": (1, 4096)}}, {options})
def row_sum(x):
    M, N = x.shape
    y = x.float().sum(-1)
{body}
    return y.to(x.dtype)
"""


def write_harness(folder, text, name="harness.py"):
    path = folder / name
    path.write_text("import os, torch\nimport fuzzkern as fk\n" + textwrap.dedent(text))
    return path


def write_row_sum(folder, body="", options=""):
    """A correct row sum `y`, and then `body`, which may spoil it."""
    body = textwrap.indent(textwrap.dedent(body), "    ")
    return write_harness(folder, ROW_SUM.format(body=body, options=options))


def case_of(target, dims=(), **fields) -> Case:
    return replace(nominal_case(target.domain).with_dims(dict(dims)), **fields)


def verdict_on(target, case=None, device="cpu", **options):
    """`options` are fields of `ExecRequest`."""
    device = "cuda:0" if device == "cuda" else device
    request = ExecRequest(case or case_of(target), **options)
    return verdict_of(InProcessExecutor(target, device), request)


def broken(target, case=None, device="cpu"):
    """The gates and kinds that the case breaks."""
    return [f"{v.gate}:{v.kind}" for v in verdict_on(target, case, device).violations]


class Cli:
    """The real command, in its own process, on one workdir."""

    def __init__(self, workdir):
        self.workdir = workdir

    def command(self, *arguments):
        return [sys.executable, "-m", "fuzzkern", *map(str, arguments), "--workdir", self.workdir]

    def __call__(self, *arguments, code=0):
        done = subprocess.run(self.command(*arguments), capture_output=True, text=True, cwd=ROOT)
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code))
