"""Databases that were cut short, half made, or are read by an old SQLite."""

import re
import shutil
from contextlib import closing

import pytest
from click.testing import CliRunner

import fuzzkern as fk
from fuzzkern.cli.main import main
from fuzzkern.store import connection
from fuzzkern.store.merge import merge
from fuzzkern.store.workdir import Workdir
from tests.report.nights import finding, night, report, two_nights

LOOKING = [["findings"], ["status"], ["report"], ["show", "00000001"], ["recheck"]]
WRITING = [["triage", "00000001", "fixed"], ["run", "--target", "demo_softmax", "--cases", "1"]]
AFTER_3_26 = re.compile(
    r"\b(iif|unixepoch|concat|concat_ws|format|string_agg|octet_length|jsonb\w*)\s*\("
    r"|\b(RETURNING|MATERIALIZED|STRICT|GENERATED|sqlite_schema)\b|\w*table_list\b|->"
    r"|\b(NULLS (FIRST|LAST)|DROP COLUMN|(RIGHT|FULL) (OUTER )?JOIN|DISTINCT FROM|FILTER \()",
    re.IGNORECASE,
)


@pytest.mark.parametrize("size", [0, 1, 100, 4096, 20_000, -4096, -1])
def test_no_command_takes_a_cut_database_for_a_clean_one(tmp_path, size):
    file = two_nights(tmp_path / "cut") / "fuzzkern.db"
    file.write_bytes(left := file.read_bytes()[:size])
    commands = [[*command, "--workdir", file.parent] for command in (*LOOKING, *WRITING)]
    for command in (*commands, ["merge", file.parent, "--workdir", tmp_path / "all"]):
        result = CliRunner().invoke(main, list(map(str, command)))
        assert result.exit_code == 2 and "damaged or cut short" in result.output, command
    assert file.read_bytes() == left


@pytest.mark.parametrize("size", [0, 8192])
def test_a_database_that_is_cut_under_its_log_is_refused_and_the_log_kept(tmp_path, size):
    with closing(Workdir(two_nights(tmp_path / "live")).database(create=True)) as database:
        database.mark("00000001", "confirmed")
        shutil.copytree(tmp_path / "live", cut := tmp_path / "cut")
    (cut / "fuzzkern.db").write_bytes((cut / "fuzzkern.db").read_bytes()[:size])
    with pytest.raises(fk.UsageError, match="damaged or cut short"):
        Workdir(cut).database()
    assert size or (cut / "fuzzkern.db-wal").stat().st_size


def test_a_run_that_dies_while_it_makes_the_database_leaves_a_usable_workdir(tmp_path, monkeypatch):
    def dies(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(connection, "_migrate", dies)
        Workdir(tmp_path).database(create=True)
    assert not Workdir(tmp_path).exists
    with night(tmp_path, sum=(1, 1)) as database:
        database.save(finding(1))
    assert len(Workdir(tmp_path).database().findings()) == 1


def test_the_log_of_a_removed_database_does_not_reach_a_new_one(tmp_path):
    with closing(Workdir(two_nights(tmp_path / "live")).database(create=True)) as database:
        database.mark("00000001", "confirmed")
        shutil.copytree(tmp_path / "live", tmp_path / "new")
    (tmp_path / "new" / "fuzzkern.db").unlink()
    assert not Workdir(tmp_path / "new").database(create=True).findings()


def test_no_statement_needs_more_than_sqlite_3_26(tmp_path, monkeypatch):
    statements, connect = [], connection._connect

    def traced(*arguments):
        (opened := connect(*arguments)).set_trace_callback(statements.append)
        return opened

    monkeypatch.setattr(connection, "_connect", traced)
    (tmp_path / "all").mkdir()
    merge(Workdir(two_nights(tmp_path / "one")), Workdir(tmp_path / "all"))
    report(tmp_path / "all")
    assert len(statements) > 100
    assert not [sql for sql in statements if AFTER_3_26.search(re.sub("'[^']*'", "", sql))]
