"""The HTML report, in a real browser."""

import pytest

from fuzzkern.model.severity import Severity
from fuzzkern.report.page import SHOWN
from tests.report.browser import CHROMIUM, chromium
from tests.report.nights import EVIDENCE, finding, night, report, two_nights

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
VISIBLE = "$$('.finding').filter(row => row.checkVisibility()).map(row => row.id.slice(2))"
HOSTILE = "</script></pre>'\"><img id=made src=x onerror=\"document.title='ran'\">{{7*7}}&lt;"


@pytest.fixture(scope="module")
def started():
    with chromium() as made:
        yield made


@pytest.fixture
def browser(started):
    yield started
    assert not started.heard("Runtime.exceptionThrown", "Log.entryAdded")
    assert len(started.heard("Network.requestWillBeSent")) == 1


def type_filter(browser, words):
    browser("$('#filter').select()")
    browser.call("Input.insertText", text=words)


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_opens_on_the_news(browser, tmp_path, width):
    report(two_nights(tmp_path))
    browser.open(tmp_path / "report.html", width)
    groups = browser("$$('.group').map(g => [g.id, ...$$('.finding', g).map(f => +f.id.slice(2))])")
    assert groups == [
        *(["new", 7, 6], ["back", 3], ["fixed", 2]),
        *(["failing", 1], ["ignored", 4], ["earlier", 5]),
    ]
    assert browser("$('#new .finding').getBoundingClientRect().top") < 800

    browser("$$('.finding > summary').forEach(summary => summary.click())")
    assert browser("document.documentElement.scrollWidth") <= width
    assert browser("$('.marked').dataset.line + $('.marked').innerText.trim()") == "8at_fault"
    at = "$$('.heat path').map(p => [p.classList[0], p.getBBox().x, p.getBBox().y])"
    assert {("over5", 56, 0), ("nonfinite", 0, 28)} <= set(map(tuple, browser(at)))
    assert "fk.check('/gone/k.py:sum'" in browser("$('#f-00000007').textContent")
    assert "fuzzkern recheck 00000006" in browser("$('#f-00000006').innerText")

    cells = browser("$$('.gates tr').map(row => [...row.cells].map(td => td.innerText.trim()))")
    scan, total = (dict(zip(cells[0], row, strict=True)) for row in cells[1:])
    wanted = {"CMP-01": "200", "CMP-02": "n/a", "CMP-03": "fail", "ORD-02": "waived"}
    assert wanted.items() <= total.items() and total["EXC-02"] == scan["CMP-01"] == "not tested"
    assert "scan: NOT TESTED" in browser("$('#gaps').innerText")
    assert browser("$('.chart polyline').getBBox().width") == 300


def test_the_page_leads_with_the_worst_and_folds_minor_findings_away(browser, tmp_path):
    with night(tmp_path, sum=(1, 1)) as database:
        for number, severity in enumerate(Severity, 1):
            database.save(finding(number, severity=severity, amplified=True, impact=HOSTILE))
    report(tmp_path)
    browser.open(tmp_path / "report.html")
    assert browser("$('header nav').innerText").replace("\n", " ") == "1 Critical 1 Major 1 Minor"
    assert browser("$('#worst li').textContent") == f"critical sum: {HOSTILE}"
    assert browser(VISIBLE) == ["00000003", "00000002"]
    type_filter(browser, "minor")
    assert browser(VISIBLE) == ["00000001"]
    browser.open(tmp_path / "report.html", fragment="#f-00000001")
    assert "00000001" in browser(VISIBLE)


def test_findings_past_the_first_screens_are_found_opened_and_escaped(browser, tmp_path):
    count = 6 * SHOWN
    with night(tmp_path, **{HOSTILE: (1, 1)}) as database:
        for number in range(1, count + 1):
            database.save(stored := finding(number, HOSTILE, message=HOSTILE))
            database.mark(stored.id, "confirmed", HOSTILE)
            code = [{"file": HOSTILE, "first": 1, "lines": [HOSTILE], "name": HOSTILE}]
            database.save_evidence(stored.id, EVIDENCE | {"code": code, "note": HOSTILE})
    report(tmp_path)
    browser.open(tmp_path / "report.html", fragment=f"#f-{count:08x}")
    browser.wait_for(f"#f-{count:08x} .heat")
    assert len(browser(VISIBLE)) == SHOWN + 1
    assert browser("$$('.heat').length") == SHOWN + 1
    browser("$('#new .more').click()")
    assert len(browser(VISIBLE)) == 5 * SHOWN
    type_filter(browser, "cmp-03 N=287")
    assert browser(VISIBLE) == [f"{287:08x}"]
    browser(f"$('#f-{287:08x} summary').click()")
    browser.wait_for(f"#f-{287:08x} .heat")
    for number in (1, 287):
        assert browser(f"$('#f-{number:08x} .source').textContent") == f"{HOSTILE}\n"
        assert browser(f"$$('#f-{number:08x} dd')[2].textContent") == HOSTILE
    assert browser("$$('img, #made').length") == 0
