"""Runs a drafted script in a Python that cannot import fuzzkern. It imports no torch itself."""

from __future__ import annotations

import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_LAUNCHER = (
    "import resource, runpy, sys; resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
    " sys.modules['fuzzkern'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
)
_SECONDS = 600
_UNFAITHFUL = "Triton's own interpreter gives other values than a GPU would; export it on a GPU"
_WRONG_VALUE = re.compile(r"AssertionError: BUG: .* got (\S+), expected")


@dataclass(frozen=True)
class Draft:
    """A script without its header, and how to tell that it shows the finding; see `Check`."""

    code: str
    sign: str
    may_crash: bool
    values: Sequence[tuple[str, float]]
    libraries: Sequence[str]
    """What it imports, besides Python's own modules."""
    variables: Mapping[str, str]
    """The environment variables that it reads in place of absolute paths, with those paths."""
    path: Sequence[str]
    """Where the libraries are on this machine."""
    private_folders: Sequence[str]
    """Those of the harness and the user's code, which the script must not name."""


def run_script(script: Path, draft: Draft) -> subprocess.CompletedProcess[str]:
    """Runs it in an empty folder. Raises TimeoutExpired after ten minutes."""
    variables = {**os.environ, **draft.variables, "PYTHONPATH": os.pathsep.join(draft.path)}
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run(
            [sys.executable, "-P", "-c", _LAUNCHER, str(script.resolve())],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )


def why_not_shown(source: str, draft: Draft) -> str:
    """Runs the script. Returns "" if it fails, and for the finding's own reason."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder) / "repro.py").write_text(source, encoding="utf-8")
        try:
            done = run_script(script, draft)
        except subprocess.TimeoutExpired:
            return f"the script had not ended after {_SECONDS} seconds"
    if done.returncode == 0 and draft.values:
        return _UNFAITHFUL
    if done.returncode == 0:
        return "the script passes, so only fuzzkern's own checks see it"
    if done.returncode < 0:
        return "" if draft.may_crash else f"the script dies of signal {-done.returncode}"
    # A traceback quotes source, in lines that are indented by four spaces.
    said = re.sub(r"(?m)^    .*\n", "", done.stderr)
    if not re.search(draft.sign, said):
        errors = re.findall(r"(?m)^[\w.]+(?:Error|Exception)\b.*", said) or [said.strip()[-300:]]
        return f"the script fails for another reason: {errors[-1][:300]}"
    if draft.values and not _is_known(_WRONG_VALUE.search(said), draft.values):
        return _UNFAITHFUL
    return ""


def _is_known(reported: re.Match[str] | None, values: Sequence[tuple[str, float]]) -> bool:
    got = float(reported[1]) if reported else math.nan
    return any(repr(got) == value or abs(got - float(value)) <= slack for value, slack in values)
