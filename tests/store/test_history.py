import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from fuzzkern.model.case import Case
from fuzzkern.model.statistics import Statistics
from fuzzkern.store.merge import merge
from fuzzkern.store.workdir import Workdir
from tests.store.test_workdir import FINDING

BUG = replace(FINDING, target="t", minimised=True, hits=3)


def workdir_with(path, *findings):
    path.mkdir(exist_ok=True)
    with closing(Workdir(path).database(create=True)) as database:
        night(database, *findings)
    return Workdir(path)


def night(database, *findings, ends=True):
    run = database.start_run(1, {})
    database.save_statistics(run, Statistics("t", "t.py", {}, {}, 1.0, {"cases": 10}))
    for finding in findings:
        database.save(finding)
    if ends:
        database.end_run(run)
    return database.history.news()


def dump(workdir):
    with closing(sqlite3.connect(workdir.path / "fuzzkern.db")) as connection:
        return sorted(connection.iterdump()), sorted(workdir.path.glob("corpus/*/*"))


def write_format_1(path):
    path.mkdir()
    with closing(sqlite3.connect(path / "fuzzkern.db")) as connection:
        connection.executescript(Path(__file__).with_name("format_1.sql").read_text())
    return Workdir(path)


def test_format_1_opens_whole_and_only_a_writer_migrates_it(tmp_path):
    workdir = write_format_1(tmp_path / "old")
    before = (workdir.path / "fuzzkern.db").read_bytes()
    with closing(sqlite3.connect(workdir.path / "fuzzkern.db")) as old:
        old.row_factory = sqlite3.Row
        tables = {
            name: dict(old.execute(f"SELECT * FROM {name}").fetchone())
            for name in ("findings", "runs", "run_targets")
        }
    for create in (False, True):
        with closing(workdir.database(create)) as database:
            for name, row in tables.items():
                (migrated,) = database.connection.execute(f"SELECT * FROM {name}")
                assert row.items() <= dict(migrated).items()
            (finding,) = database.findings()
            assert database.summaries()[0]["tolerance_free"] is finding.tolerance_free is False
            assert database.history.news() == {finding.id: "new"}
            assert database.statistics()["demo_softmax"].counts["judged"] == 60
            assert len(database.connection.execute("SELECT * FROM failing").fetchall()) == 1
        assert ((workdir.path / "fuzzkern.db").read_bytes() == before) != create


def test_news_is_what_the_latest_night_changed(tmp_path):
    database = Workdir(tmp_path).database(create=True)
    assert night(database, BUG) == {BUG.id: "new"}
    assert night(database, BUG) == {}
    assert night(database, replace(BUG, status="fixed")) == {BUG.id: "fixed"}
    assert night(database, BUG, ends=False) == {BUG.id: "back"}
    assert night(database, BUG) == {BUG.id: "back"}, "the restart of a killed run is the same night"
    assert [event.status for event in database.history.events(BUG.id)] == [
        "open",
        "fixed",
        "regressed",
    ]


@pytest.mark.parametrize(
    ("mark", "seen", "status"),
    [
        ("ignored", "open", "ignored"),
        ("ignored", "fixed", "ignored"),
        ("confirmed", "open", "confirmed"),
        ("confirmed", "fixed", "fixed"),
        ("fixed", "open", "regressed"),
        ("open", "ignored", "open"),
    ],
)
def test_a_run_does_not_undo_a_mark_made_meanwhile(tmp_path, mark, seen, status):
    run, person = (Workdir(tmp_path).database(create=True) for _ in range(2))
    run.save(BUG)
    person.mark(BUG.id, mark, "why \udcff")
    assert run.save(replace(BUG, status=seen, hits=4)) == status
    stored = person.finding(BUG.id)
    assert (stored.status, stored.note, stored.hits) == (status, "why \\udcff", 4)


def test_merging_unites_one_bug_and_twice_changes_nothing(tmp_path):
    crash = replace(BUG, id="c0", violation=replace(BUG.violation, gate="RUN-01", kind="exit"))
    ours = workdir_with(tmp_path / "a", BUG)
    theirs = workdir_with(
        tmp_path / "b",
        *(replace(BUG, id="b0", hits=4), crash, replace(BUG, target="other", hits=9)),
        replace(crash, id="c1", status="duplicate", merged_into="c0"),
    )
    theirs.add_to_corpus("t", Case({"N": 5}, "float32").dumps())
    with closing(theirs.database(create=True)) as database:
        database.mark("b0", "ignored", "upstream knows")
        database.save_evidence("c0", {"code": []})
    old, untouched = write_format_1(tmp_path / "old"), dump(theirs)

    added, _ = merge(theirs, ours)
    merge(old, ours)
    assert added["findings"] == 2 and added["corpus entries"] == added["runs"] == 1
    database = ours.database()
    united = database.finding("b0")
    assert (united.id, united.hits, united.status) == (BUG.id, 7, "ignored")
    assert united.note == "upstream knows"
    assert database.finding("c1").id == "c0" and database.evidence("c0")
    assert [f.hits for f in database.findings("other")] == [9], "its id was taken here"
    assert database.statistics()["t"].counts["cases"] == 20
    assert len(database.findings()) == 4

    once = dump(ours)
    for source in (theirs, old):
        assert not +merge(source, ours)[0]
    assert (dump(ours), dump(theirs)) == (once, untouched)


def test_merging_to_and_fro_counts_each_hit_once(tmp_path):
    a, b = workdir_with(tmp_path / "a", BUG), workdir_with(tmp_path / "b", replace(BUG, id="b0"))
    for _ in range(2):
        merge(a, b)
        merge(b, a)
    assert [[f.hits for f in each.database().findings()] for each in (a, b)] == [[6], [6]]


def test_a_later_merge_brings_what_has_happened_since(tmp_path):
    ours, theirs = workdir_with(tmp_path / "a"), workdir_with(tmp_path / "b", BUG)
    merge(theirs, ours)
    workdir_with(theirs.path, replace(BUG, hits=5), replace(BUG, hits=5, status="fixed"))
    merge(theirs, ours)
    assert [(f.hits, f.status) for f in ours.database().findings()] == [(5, "fixed")]
