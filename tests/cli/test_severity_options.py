"""`--min-severity`, `triage` by filter, and severities in each output."""

import json
import shutil
from xml.etree import ElementTree

from click.testing import CliRunner

from fuzzkern.cli.main import main
from fuzzkern.model.severity import Severity
from tests.report.nights import finding, night, report
from tests.support import ROOT, write_harness

RELEASE = ROOT / "tests/compatibility/release_046040d"
REFUSES = """
    @fk.target(reference=lambda x: x * 2, inputs={{"x": fk.tensor("N", finite=True)}},
               dims={{"N": (1, 8)}}, dtypes=["float32"])
    def refuses(x):
        assert {condition}
        return x * 2
"""


def rated(path):
    """Findings 1 to 5: minor, major, critical, unrated, and minor but not amplified yet."""
    with night(path, sum=(10, 10), scan=(10, 10)) as database:
        for number, severity in enumerate(Severity, 1):
            database.save(finding(number, severity=severity, amplified=True, impact="It hurts."))
        database.save(finding(4, "scan", gate="EXC-01", kind="class"))
        database.save(finding(5, "scan", severity=Severity.MINOR))
    return path


def command(path, *arguments, code=0):
    result = CliRunner().invoke(main, [*arguments, "--workdir", str(path)])
    assert result.exit_code == code, result.output
    return result.output


def listed(path, *arguments):
    return [int(row["id"]) for row in json.loads(command(path, "findings", "--json", *arguments))]


def test_findings_are_listed_worst_first_and_filtered_only_once_rated(tmp_path):
    assert listed(rated(tmp_path)) == [3, 2, 4, 5, 1]
    assert listed(tmp_path, "--min-severity", "critical") == [3, 4, 5]
    words = [line.split()[1] for line in command(tmp_path, "findings").splitlines()]
    assert words == ["SEVERITY", "critical", "major", "unrated", "minor?", "minor"]
    assert "It hurts." in command(tmp_path, "show", "00000002")


def test_junit_fails_only_what_counts_and_markdown_names_the_severity(tmp_path):
    xml = report(rated(tmp_path), "--format", "junit", "--min-severity", "major")
    root = ElementTree.fromstring(xml.encode())
    results = {t.get("name")[:8]: t[0].tag for t in root.iter("testcase") if len(t)}
    assert [results[f"{n:08}"] for n in (1, 2, 4)] == ["skipped", "failure", "failure"]
    severities = {each.get("name"): each.get("value") for each in root.iter("property")}
    assert severities["severity.00000002"] == "major"
    assert "- Severity: `major`" in report(tmp_path, "00000002")


def test_triage_takes_many_ids_or_a_filter(tmp_path):
    command(rated(tmp_path), "triage", "00000002", "00000003", "confirmed")
    assert listed(tmp_path, "--status", "confirmed") == [3, 2]
    command(tmp_path, "triage", "ignored", "--severity", "minor", "-m", "noise")
    assert listed(tmp_path, "--status", "ignored") == [1]
    command(tmp_path, "triage", "fixed", "--target", "scan", "--gate", "EXC-01:class")
    assert listed(tmp_path, "--status", "fixed") == [4]


def test_triage_marks_nothing_after_a_mistake(tmp_path):
    rated(tmp_path)
    assert "give an ID" in command(tmp_path, "triage", "ignored", code=2)
    assert "did you mean" in command(tmp_path, "triage", "ignored", "--gate", "EXC-1", code=2)
    assert "no finding" in command(tmp_path, "triage", "ignored", "--target", "other", code=2)
    command(tmp_path, "triage", "00000002", "ffff", "ignored", code=2)
    assert listed(tmp_path, "--status", "ignored") == []


def test_a_minor_finding_sets_the_exit_code_only_by_default(cli, tmp_path):
    harness = write_harness(tmp_path, REFUSES.format(condition="len(x) != 3"))
    config = tmp_path / "nightly.toml"
    config.write_text(f'min_severity = "major"\ntargets = ["{harness.name}"]')
    said = cli("run", "--config", config, "--cases", 40, "--seed", 1, "--device", "cpu")
    assert "1 below --min-severity major" in said
    assert "(minor)" in cli("recheck", "--device", "cpu", code=1)
    cli("recheck", "--device", "cpu", "--min-severity", "major")


def test_a_launcher_that_refuses_most_cases_is_not_tested(fuzz, tmp_path):
    harness = write_harness(tmp_path, REFUSES.format(condition="len(x) > 8"))
    progress = fuzz(harness, cases=10, min_severity=Severity.MAJOR)
    assert not progress.counting(Severity.MAJOR) and not progress.targets[0].tested


def test_an_old_finding_counts_until_a_recheck_rates_it(cli):
    shutil.copytree(RELEASE / "workdir", cli.workdir)
    old = cli.json("findings", "--min-severity", "critical")
    assert len(old) == len(cli.json("findings")) and {f["severity"] for f in old} == {None}
    ids = [f["id"] for f in old if f["target"] in ("drops_tail", "swallows_nan")]
    cli("recheck", *ids, "--target", RELEASE / "harness.py", "--device", "cpu", code=1)
    now = {f["target"]: f["severity"] for f in cli.json("findings") if f["impact"] and f["worst"]}
    assert now == {"drops_tail": "critical", "swallows_nan": "major"}
