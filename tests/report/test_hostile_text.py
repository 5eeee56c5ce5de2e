"""Names, messages and notes stay text in every output of every command."""

import ast
import contextlib
import html
import json
import os
import pty
import re
import signal
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from fuzzkern.cli.main import main
from fuzzkern.report.text import safe
from fuzzkern.workers import zygotes
from tests.support import ROOT, write_harness

MARKUP = "<img id=made>&amp;'\"]]>[bold red]x[/nothing]:smile:```{0}%s{{7*7}}$(touch made)'; --"
CONTROLS = "\x1b]0;made\x07\x9b2J\r\b\u202e\u2028\ufffe"
FOLDER = "<img id=made>'\" [bold] \x1b]0;made\x07\n\udcff"
"""For paths, which hold no slash; the last character is a byte that is not UTF-8."""
HOSTILE = f'../{MARKUP}{CONTROLS}\0\udcff\ud800"""\nopen("made", "w")#coding: x\\'
ESCAPED = html.escape(MARKUP, quote=False)
EVER = ("--since", "2001-01-01")
HARNESS = f"""
text = {HOSTILE!r}
@fk.target(reference=lambda x, mode: x + 1, name=text, waive={{"ORD-02": text}}, rejects=KeyError,
           inputs={{"x": fk.tensor("N"), "mode": fk.choice(text)}}, dims={{"N": [1, 2, 3]}},
           dtypes=["float32"], nominal={{"N": 2}})
def kernel(x, mode):
    {HOSTILE!r}
    print(text.encode(errors="replace").decode())
    if len(x) == 2: raise ValueError(text)  # {MARKUP} \x1b]0;made\x07
    raise KeyError(text)
"""


def assert_text(output):
    """Nothing that a terminal acts on, and nothing of the markup lost or made something of."""
    assert all(char.isprintable() or char == "\n" for char in output), repr(output)
    assert "Traceback" not in output and MARKUP in output, output


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A folder with the harness, and the workdir of a run on a terminal that skipped another."""
    (folder := tmp_path_factory.mktemp("hostile") / FOLDER).mkdir()
    command = [sys.executable, "-m", "fuzzkern", "run", "--target", write_harness(folder, HARNESS)]
    broken = write_harness(folder, f"raise ValueError({HOSTILE!r})", "broken.py")
    command += ["--target", broken, "--keep-going"]
    command += ["--cases", "40", "--seed", "1", "--device", "cpu", "--workdir", folder / "workdir"]
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "900"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=ROOT, env=environment) as run:
        os.close(theirs)
        closed = contextlib.suppress(OSError)  # How a terminal says that it was closed.
        with open(ours, "rb", 0) as screen, (folder / "screen").open("wb") as copy, closed:
            copy.writelines(screen)
    assert run.returncode == 2, (folder / "screen").read_bytes()
    return folder


@pytest.fixture
def command(place, zygote, monkeypatch):
    """Runs a command in this process, with the tests' zygote. ID stands for the finding's."""
    monkeypatch.setattr(zygotes, "_Root", lambda device: zygote._root)
    monkeypatch.setattr(zygote._root, "close", lambda: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(place)

    def run(*arguments, code=0, workdir=place / "workdir"):
        words = [name if word == "ID" else str(word) for word in (*arguments, "--workdir", workdir)]
        result = CliRunner().invoke(main, words, color=True)  # Or click would strip escapes.
        assert result.exit_code == code, result.output
        return (result.stdout_bytes + result.stderr_bytes).decode()

    name = json.loads(run("findings", "--json"))[0]["id"]
    run("triage", "ID", "confirmed", "--note", HOSTILE)
    yield run
    assert not any((folder / "made").exists() for folder in (place, ROOT))


def test_a_run_on_a_terminal_and_the_files_that_it_makes(place):
    screen = (place / "screen").read_bytes().decode()
    assert_text(re.sub(r"\x1b\[(\?25[hl]|[\d;]*[AKm])|\r", "", screen))  # Less rich's own.
    assert "\x1b]" not in screen
    made = [*(place / "workdir").glob("*/*")]
    assert made and all(re.fullmatch(r"\w[\w.-]*", path.name, re.ASCII) for path in made)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("findings", 0),
        ("show ID --unreached", 0),
        ("status --unreached", 0),
        ("targets --target harness.py", 0),
        ("verify --target harness.py --cases 0", 1),
        ("repro ID", 1),
        ("recheck", 1),
        ("minimize ID", 0),
        ("run --target harness.py --cases 5", 1),
    ],
)
def test_commands(command, line, code):
    assert_text(command(*line.split(), code=code))
    if any("--json" in param.opts for param in main.commands[line.split()[0]].params):
        document = command(*line.split(), "--json", code=code)
        assert document.isascii() and not re.search(r"[\0-\t\v-\x1f]", document)
        assert json.loads(document) and json.dumps(MARKUP)[1:-1] in document


@pytest.mark.parametrize(
    "arguments",
    [
        ["show", "{}"],
        ["triage", "ID", "{}"],
        ["run", "--target", "{}"],
        ["run", "--config", "{}"],
        ["merge", "{}"],
        ["resources", "--target", "harness.py", "--arch", "{}"],
        ["report", "-o", "{}"],
        ["report", "--since", "{}"],
        ["doctor", "--device", "{}"],
        ["findings", "{}"],
        ["findings", "--{}"],
        ["{}"],
    ],
)
def test_errors_that_repeat_what_was_typed(command, arguments):
    said = command(*(word.replace("{}", f"made{CONTROLS}\udcff") for word in arguments), code=2)
    assert "made" in said
    assert_text(said + MARKUP)


def test_a_harness_that_was_skipped_is_in_every_report(command):
    for kind in ("html", "junit", "markdown"):
        assert "broken.py:3: ValueError" in command("report", "--format", kind, "-o", "-", *EVER)


def test_a_merge_keeps_the_text(command, place, tmp_path):
    assert_text(command("merge", place / "workdir", workdir=tmp_path) + MARKUP)
    ours, theirs = (
        command("show", "ID", workdir=folder) for folder in (tmp_path, place / "workdir")
    )
    assert ours == theirs
    assert "broken.py" in command("report", "--format", "markdown", *EVER, workdir=tmp_path)


def test_resources(place):
    line = [
        sys.executable,
        "-m",
        "fuzzkern",
        "resources",
        "--target",
        "harness.py",
        "--arch",
        "sm_90",
    ]
    done = subprocess.run([*line, "--workdir", "workdir"], capture_output=True, cwd=place)
    assert_text((done.stdout + done.stderr).decode())


def test_audit(command, tmp_path):
    model = "import torch\nclass Model{}(torch.nn.Module):\n    def forward(self, x): {}\n"
    inputs = "def get_inputs(): return [torch.ones(2)]\ndef get_init_inputs(): return []\n"
    (tmp_path / "r.py").write_text(model.format("", "return x + 1") + inputs)
    (tmp_path / "c.py").write_text(model.format("New", f"raise ValueError({HOSTILE!r})"))
    row = {"id": HOSTILE, "reference": "r.py", "candidate": "c.py"}
    (manifest := tmp_path / "m.jsonl").write_text(json.dumps(row))
    assert_text(command("audit", manifest, "--seconds", 0.3, code=1, workdir=tmp_path))
    name = json.loads(command("findings", "--json", workdir=tmp_path))[0]["id"]
    for line in (f"show {name}", f"report {name}", "report --format junit"):
        assert_text(command(*line.split(), workdir=tmp_path).replace(ESCAPED, MARKUP))


def assert_only_ours(script):
    tree = ast.parse(script)
    called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    assert called <= {"torch.full", "torch.tensor", "fk.check", "print"} and "fk.check" in called
    assert_text(script)


def test_an_exported_script(command, tmp_path):
    assert_text(command("export", "ID", "-o", script := tmp_path / FOLDER) + MARKUP)
    assert_only_ours(script.read_text())
    done = subprocess.run([sys.executable, script], capture_output=True, errors="replace")
    assert done.returncode == 1
    assert_text(done.stderr.rpartition("AssertionError")[2])


def test_html(command):
    tags, words = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = words.append
    parser.feed(page := command("report", "-o", "-", *EVER))
    assert_text(page + MARKUP)
    assert not [tag for tag, attributes in tags if tag == "img" or attributes.get("id") == "made"]
    assert [tag for tag, _ in tags].count("script") == 1
    assert sum(MARKUP in word for word in words) >= 8 and safe(HOSTILE) in words


def test_junit(command):
    suite, _ = ElementTree.fromstring(command("report", "--format", "junit", *EVER).encode())
    assert suite.get("name") == safe(HOSTILE)
    assert_text(suite.find("*/failure").get("message"))
    assert_text(suite.find("*/failure").text)


@pytest.mark.parametrize("only", [[], ["ID"]])
def test_markdown(command, only):
    assert_text(document := command("report", "--format", "markdown", *only, *EVER))
    blocks = MarkdownIt().parse(document)
    tokens = [*blocks, *(token for block in blocks for token in block.children or ())]
    holding = {token.type for token in tokens if "made" in token.content}
    assert holding == {"fence", "code_inline", "inline"}
    if only:
        assert_only_ours([token for token in blocks if token.type == "fence"][-1].content)
