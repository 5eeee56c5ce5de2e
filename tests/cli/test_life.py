import shutil
import subprocess

from tests.support import ROOT, write_row_sum

CPU = ("--device", "cpu")
BUG = "if N > 9: y = -y"


def git(folder, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    done = subprocess.run(
        ["git", *identity, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def commit(folder, body):
    write_row_sum(folder, body)
    git(folder, "add", "harness.py")
    git(folder, "commit", "-m", "change")
    return git(folder, "rev-parse", "HEAD")


def test_a_finding_lives_through_marks_mends_and_moves(cli, fuzz, tmp_path):
    git(tmp_path, "init")
    broken, harness = commit(tmp_path, BUG), tmp_path / "harness.py"
    (name,) = fuzz(harness, "work dir", cases=40).findings
    assert [finding["news"] for finding in cli.json("findings", "--news")] == ["new"]

    assert "did you mean 'ignored'" in cli("triage", name, "ignore", code=2)
    cli("triage", name[:4], "ignored", "--note", "known upstream")
    progress = fuzz(harness, "work dir", cases=40)
    assert (progress.findings, progress.ignored) == ({}, {name})
    assert cli.json("status")["targets"]["row_sum"]["findings"] == 0
    cli("triage", name, "confirmed")

    write_row_sum(tmp_path, "").write_text(harness.read_text().replace("4096", "8"))
    (warning,) = (w for w in fuzz(harness, "work dir", cases=1).warnings if "corpus" not in w)
    assert "stays confirmed" in warning and "the harness has changed" in warning

    mended = commit(tmp_path, "")
    shutil.move(harness, moved := tmp_path / "moved.py")
    assert "name it with --target" in cli("recheck", *CPU, code=2)
    assert "is now fixed" in cli("recheck", "--target", moved, *CPU)
    shutil.move(write_row_sum(tmp_path, BUG), moved)
    (back,) = cli.json("recheck", "--fail-on", "new", *CPU, code=1)
    assert (back["id"], back["was"], back["status"]) == (name, "fixed", "regressed")

    history = cli.json("show", name)["history"]
    assert [event["status"] for event in history] == [
        "open",
        "ignored",
        "confirmed",
        "fixed",
        "regressed",
    ]
    assert history[0]["git_commit"] == broken != mended
    assert history[0]["kernel"] == history[4]["kernel"] != history[3]["kernel"]
    assert "known upstream" in cli("show", name)


def test_git_bisect_finds_the_commit_and_skips_one_that_does_not_load(
    cli, fuzz, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    git(tmp_path, "init")
    commits = [commit(tmp_path, body) for body in ("", "syntax error", "pass", BUG)]
    (name,) = fuzz(tmp_path / "harness.py", "work dir", cases=40).findings
    git(tmp_path, "bisect", "start", commits[-1], commits[0])
    git(tmp_path, "checkout", commits[1])
    git(tmp_path, "bisect", "run", *cli.command("repro", name, "--bisect", *CPU))
    log = git(tmp_path, "bisect", "log")
    assert f"first bad commit: [{commits[3]}]" in log and f"skip {commits[1]}" in log


def test_merge_refuses_what_is_no_workdir(cli, tmp_path):
    assert "has no fuzzkern.db" in cli("merge", tmp_path / "nothing", code=2)
