import resource
import sqlite3
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from fuzzkern.model.statistics import Sample
from fuzzkern.report import figures
from fuzzkern.workers.heat_map import MARKS
from tests.report.nights import EVIDENCE, MAP, finding, night, report, two_nights
from tests.support import ROOT


def outcomes(suite):
    return {test.get("name"): [child.tag for child in test] for test in suite.iter("testcase")}


def test_junit_fails_what_fails_and_does_not_let_good_nights_hide_a_bad_one(tmp_path):
    report(two_nights(tmp_path), "-o", output := tmp_path / "new folder" / "night.xml")
    scan, total = root = ElementTree.parse(output).getroot()
    assert outcomes(scan)["most cases are judged"] == ["error"]
    assert {
        "00000007 MEM-01:read": ["failure"],
        "00000001 CMP-03:value": ["failure"],
        "00000002 CMP-03:value": [],
        "00000004 ORD-01:value": ["skipped"],
        "ORD-01": ["skipped"],
        "EXC-02": ["skipped"],
        "CMP-01": [],
        "most cases are judged": [],
    }.items() <= outcomes(total).items()
    assert "CMP-03" not in outcomes(total)
    assert (root.get("failures"), root.get("errors")) == ("4", "1")
    assert total.get("tests") == str(len(outcomes(total)))


def test_since_moves_the_start_of_the_news(tmp_path):
    two_nights(tmp_path)
    assert "2 new tonight, 1 back again, 1 fixed since" in report(tmp_path)
    for since in ("1.5h", "2001-02-03", "2001-02-03T04:05+06:00"):
        assert "3 new, 1 back again, 2 fixed since" in report(tmp_path, "--since", since)
    said = report(tmp_path, "--since", "0m", "--format", "markdown")
    assert "## New: 0" in said and "sum: NOT TESTED: it has not run since" in said


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--since", "yesterday"], "24h"),
        (["--since", "9" * 30 + "d"], "24h"),
        (["--since", "2999-01-01"], "future"),
        (["-o", "{}/report.pdf"], "--format"),
        (["-o", "{}/fuzzkern.db", "--format", "html"], "the database itself"),
        (["-o", "{}/fuzzkern.db/report.html"], "cannot write"),
        (["ffff"], "no finding"),
        ([""], "no finding"),
    ],
)
def test_wrong_usage(tmp_path, arguments, cause):
    two_nights(tmp_path)
    assert cause in report(tmp_path, *(word.format(tmp_path) for word in arguments), code=2)
    assert "2 new" in report(tmp_path)


def test_a_mistyped_workdir_does_not_look_clean(tmp_path):
    assert "no runs" in report(tmp_path / "typo", code=2)
    assert not (tmp_path / "typo").exists()


def test_a_failed_write_keeps_the_last_report_and_no_torch_is_needed(tmp_path):
    with night(tmp_path, sum=(1, 1)) as database:
        for number in range(1, 50):
            database.save(finding(number))
    (page := tmp_path / "report.html").write_text("yesterday's")
    code = "import sys; sys.modules['torch'] = None; from fuzzkern.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-B", "-c", code, "report", "--workdir", tmp_path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16)),
        capture_output=True,
        cwd=ROOT,
    )
    assert (done.returncode, b"cannot write" in done.stderr) == (2, True), done.stderr
    assert page.read_text() == "yesterday's" and not list(tmp_path.glob(".*"))


def test_a_database_of_format_1_is_reported_and_left_as_it_is(tmp_path):
    connection = sqlite3.connect(file := tmp_path / "fuzzkern.db")
    connection.executescript((ROOT / "tests/store/format_1.sql").read_text())
    (name,) = connection.execute("SELECT id FROM findings").fetchone()
    connection.close()
    before = file.read_bytes()
    assert "fuzzkern recheck" in report(tmp_path, "-o", "-")
    assert f"fuzzkern export {name}" in report(tmp_path, name)
    assert file.read_bytes() == before


def test_an_issue_keeps_backticks_and_markup_inside_its_code(tmp_path):
    odd = "`a``\n````\n# b @someone <img> [c](d)`"
    with night(tmp_path, sum=(1, 1)) as database:
        database.save(finding(1, odd, message=odd))
        database.mark("00000001", "confirmed", odd)
        database.save_evidence("00000001", EVIDENCE | {"harness": odd})
    issue = report(tmp_path, "0000")
    blocks = MarkdownIt().parse(issue)
    fences = [block.content for block in blocks if block.type == "fence"]
    assert fences[0] == fences[2] == f"{odd}\n" and ">   8  at_fault" in fences[1]
    compile(fences[3], "the script", "exec")
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} == {"text", "code_inline"}
    assert not any("someone" in span.content for span in spans if span.type == "text")
    assert "A GPU" in issue and "/gone" not in issue


def test_every_stored_mark_has_a_colour():
    assert len(figures.heat(MAP | {"rows": [MARKS]}).layers) == len(MARKS)


def test_runs_are_laid_end_to_end():
    samples = [Sample(1, "", 10, 0, 5), Sample(1, "", 20, 0, 8), Sample(2, "", 10, 0, 10)]
    chart = figures.chart(samples, frozenset([2]))
    assert (chart.points, chart.recent) == ("0,100.0 100,50.0 200,20.0 300,0.0", 200)
