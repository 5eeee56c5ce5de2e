"""docs/reports.md against the database."""

import contextlib
import re
import shlex
import sqlite3

from click.testing import CliRunner
from sqlite_utils.cli import cli as sqlite_utils

from tests.report.nights import report, two_nights
from tests.support import ROOT

PAGE = (ROOT / "docs/reports.md").read_text()


def examples(program):
    lines = re.findall(f"^{program} ?(.*)", PAGE, re.MULTILINE)
    assert lines
    return [shlex.split(line.replace("ID ", "00000007 "), comments=True) for line in lines]


def test_every_table_view_and_column_is_documented(tmp_path):
    rows = (re.findall(r"`(\w+)`", row) for row in re.findall(r"^\| `.*", PAGE, re.MULTILINE))
    documented = {row[0]: set(row[1:]) - {"duplicate", "waived"} for row in rows if row}
    with contextlib.closing(sqlite3.connect(two_nights(tmp_path) / "fuzzkern.db")) as database:
        query = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
        for (name,) in database.execute(query).fetchall():
            columns = {row[1] for row in database.execute(f"PRAGMA table_info({name})")}
            assert documented.get(name) == columns, name


def test_every_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(two_nights(tmp_path))
    for arguments in examples("fuzzkern report"):
        assert report(tmp_path, *arguments)
    for arguments in examples("sqlite-utils"):
        result = CliRunner().invoke(sqlite_utils, arguments)
        assert result.exit_code == 0 and re.search(r"sum|scan|00000003", result.output), arguments
