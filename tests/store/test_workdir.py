import sqlite3
from dataclasses import replace

import pytest

import fuzzkern as fk
from fuzzkern.model.case import Case
from fuzzkern.model.finding import Cause, Finding
from fuzzkern.model.rules import Condition, ShapeRule
from fuzzkern.model.verdict import Violation
from fuzzkern.store.workdir import Workdir

HOSTILE = "x'); DROP TABLE findings; --\x1b[2J/../"
CASE = Case({"N": 3}, "float32")
FINDING = Finding(
    *("ab12cd34", HOSTILE, "a.py:t", "CMP-03", "value"),
    violation=Violation("CMP-01", "value", "output 0", HOSTILE, ratio=3.5),
    case=CASE,
    original=CASE,
    found_at_case=9,
    reproduced=(3, 3),
    cause=Cause(("dtype",), ("output 0",), ShapeRule({"N": Condition(3, modulus=4)})),
)


def test_a_finding_comes_back_whole(tmp_path):
    Workdir(tmp_path).database(create=True).save(FINDING)
    stored = Workdir(tmp_path).database().finding("ab1")
    assert replace(stored, first_seen="", last_seen="") == FINDING
    assert sqlite3.connect(tmp_path / "fuzzkern.db").execute("PRAGMA journal_mode").fetchone() == (
        "wal",
    )


def test_a_merged_id_leads_to_the_finding_that_was_kept(tmp_path):
    database = Workdir(tmp_path).database(create=True)
    database.save(FINDING)
    database.save(replace(FINDING, id="ff", status="duplicate", merged_into=FINDING.id))
    assert [f.id for f in (*database.findings(), database.finding("ff"))] == [FINDING.id] * 2
    with pytest.raises(fk.UsageError, match="no finding '%'"):
        database.finding("%")


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("PRAGMA user_version = 99", "upgrade fuzzkern"), ("CREATE TABLE other (x)", "not one of")],
)
def test_a_foreign_database_is_refused_and_left_alone(tmp_path, statement, cause):
    sqlite3.connect(tmp_path / "fuzzkern.db").execute(statement)
    before = (tmp_path / "fuzzkern.db").read_bytes()
    with pytest.raises(fk.UsageError, match=cause):
        Workdir(tmp_path).database(create=True)
    assert (tmp_path / "fuzzkern.db").read_bytes() == before


def test_a_corrupt_corpus_entry_costs_only_itself(tmp_path):
    workdir = Workdir(tmp_path)
    workdir.add_to_corpus(HOSTILE, CASE.dumps())
    (folder,) = (tmp_path / "corpus").iterdir()
    (folder / "bad.json").write_bytes(b"\xff{")
    cases, complaints = workdir.corpus(HOSTILE)
    assert cases == [CASE]
    assert "bad.json" in complaints[0]
