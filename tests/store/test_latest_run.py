from collections import Counter

from fuzzkern.model.statistics import Statistics
from fuzzkern.report.caveats import caveats
from fuzzkern.store.workdir import Workdir


def totals_after(folder, *runs):
    database = Workdir(folder).database(create=True)
    for cases, judged in runs:
        counts = Counter(cases=cases, judged=judged, invalid=cases - judged)
        notes = {"invalid": f"one of {cases}"} if judged < cases else {}
        statistics = Statistics("sum", "", {}, {}, 1.0, counts, notes=notes)
        database.save_statistics(database.start_run(0, {}), statistics)
    return database.statistics()["sum"]


def test_a_mended_harness_is_tested_though_its_totals_are_mostly_invalid(tmp_path):
    totals = totals_after(tmp_path, (1000, 1), (20, 20), (0, 0))
    assert (totals.counts["cases"], totals.counts["invalid"]) == (1020, 999)
    assert totals.tested and not totals.notes and not list(caveats(totals))


def test_good_runs_do_not_hide_a_bad_latest_one(tmp_path):
    totals = totals_after(tmp_path, (1000, 1000), (20, 1), (0, 0))
    assert not totals.tested
    assert list(caveats(totals)) == [
        "sum: NOT TESTED: 19 of 20 cases were invalid, such as: one of 20"
    ]
