"""Manifests, resuming, and the command."""

import json
import subprocess
import sys

import pytest

from fuzzkern.audit.auditor import Options
from fuzzkern.audit.batch import audit_all
from fuzzkern.audit.files import Pair
from fuzzkern.audit.manifest import read_manifest
from fuzzkern.audit.result import summary
from fuzzkern.audit.text import totals
from fuzzkern.errors import UsageError
from fuzzkern.workers.settings import Limits
from tests.audit.pairs import candidate, reference

SWALLOWS_NAN = candidate("return torch.where(x > 0, x, 0)")


def test_a_bad_row_costs_only_itself_and_a_batch_resumes(tmp_path, on_cpu, workdir):
    files = {
        "réf érence.py": reference(),
        "a/kernel.py": candidate(),
        "b/kernel.py": SWALLOWS_NAN,
        "syntax.py": "class ModelNew(:",
        "hangs.py": candidate(before="threading.Event().wait()"),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8-sig")
    rows = [{"reference": "réf érence.py", "candidate": name} for name in [*files][1:]]
    rows += [
        {"reference": "réf érence.py", "candidate": "missing.py"},
        {
            "id": "inline",
            "reference_source": reference(),
            "candidate_source": candidate("return x * 2"),
        },
        {"reference": "réf érence.py"},
    ]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    manifest = tmp_path / "manifest.jsonl"
    manifest.write_bytes("\r\n\r\n".join([*lines, "{not json"]).encode("utf-8-sig"))

    def run(rows):
        fresh, options = [], Options(seconds=1e-3, limits=Limits(timeout=3))
        watch = lambda result, now: fresh.extend([result.id] * now)  # noqa: E731
        return audit_all(rows, on_cpu, options, workdir, 2, watch=watch), fresh

    results, _ = run(read_manifest(manifest))
    assert [result.verdict for result in results] == [
        *("pass", "fail", "broken", "broken", "broken", "fail", "broken", "broken")
    ]
    for at, cause in {2: "SyntaxError", 3: "did not return", 4: "missing.py", 7: ":15:"}.items():
        assert cause in results[at].reason
    assert results[0].target != results[1].target

    counts = summary(results)
    assert (counts["judged"], counts["any_violation"]["kernels"]) == (3, 2)
    assert counts["tolerance_free"]["kernels"] == counts["by_gate"]["EXC-01"]["kernels"] == 1
    assert list(counts["against_loose"].values()) == [1, 1, 0, 1]
    assert "66.7%" in totals(counts)

    with (workdir.path / "audit.jsonl").open("a") as journal:
        journal.write('{"key": "cut short by a ki')
    (tmp_path / "b/kernel.py").write_text(candidate())
    results, fresh = run(read_manifest(manifest)[:2])
    assert ([r.verdict for r in results], fresh) == (["pass", "pass"], ["b/kernel.py"])
    assert {f.status for f in workdir.database().findings(results[1].target)} == {"fixed"}
    assert run(read_manifest(manifest)[:2])[1] == []


def test_an_empty_manifest_is_an_error(tmp_path):
    (tmp_path / "empty.jsonl").write_text("\n")
    with pytest.raises(UsageError, match="lists no pair"):
        read_manifest(tmp_path / "empty.jsonl")


def test_a_finding_of_the_command_is_an_ordinary_one(cli, tmp_path):
    paths = tmp_path / "reference.py", tmp_path / 'it\'s "a" {candidate}.py'
    parts = {"init": "self.scale = nn.Parameter(torch.randn(1))"}
    paths[0].write_text(reference("return x.relu() * self.scale", **parts))
    paths[1].write_text(candidate("return torch.where(x > 0, x, 0) * self.scale", **parts))
    result = cli.json("audit", *paths, "--seconds", 0.01, "--device", "cpu", code=1)
    (finding,) = result["findings"]
    assert (finding["gate"], finding["scope"]) == ("EXC-01", "declared")
    assert finding["dims"] == {"rows": 1, "width": 1}
    assert result["loose"]["passed"]
    cli("export", finding["id"], "-o", script := tmp_path / "script.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "EXC-01:swallowed" in done.stderr


def test_wrong_usage_is_told_at_once(cli, tmp_path):
    assert "cannot read" in cli("audit", tmp_path / "a.py", tmp_path / "b.py", code=2)
    assert "CANDIDATE.py" in cli("audit", tmp_path / "a.py", code=2)


def test_a_pair_is_audited_again_once_a_module_that_it_imports_has_changed(tmp_path):
    (tmp_path / "kernel.py").write_text("import torch\nfrom helper import relu\n")
    pair, digests = Pair("pair", reference(), tmp_path / "kernel.py"), set()
    for body in ("x.relu()", "x * 0"):
        (tmp_path / "helper.py").write_text(f"def relu(x): return {body}\n")
        digests.add(pair.digest())
    assert len(digests) == 2
