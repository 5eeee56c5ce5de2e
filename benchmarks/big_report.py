"""Writes the HTML report of many synthetic findings, and times it in Chromium."""

import argparse
import random
import tempfile
import time
from pathlib import Path

from fuzzkern.workers.heat_map import MARKS
from tests.report.browser import CHROMIUM, chromium
from tests.report.nights import MAP, finding, night, report
from tests.support import ROOT

_PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def fill(workdir: Path, count: int) -> None:
    """Each finding has 40 lines of source, and a full-sized heat map with 60 scattered errors."""
    rng, names = random.Random(0), [f"target_{number}" for number in range(40)]
    lines = (ROOT / "fuzzkern/glr/wy.py").read_text().splitlines()
    with night(workdir, **dict.fromkeys(names, (10**6, 10**6))) as database:
        for number in range(1, count + 1):
            cells = ["."] * (24 * 64)
            for at in rng.sample(range(len(cells)), 60):
                cells[at] = rng.choice(MARKS)
            rows = ["".join(cells[at : at + 64]) for at in range(0, len(cells), 64)]
            evidence = {
                "statements": f"x = torch.tensor({[rng.random() for _ in range(8)]})",
                "code": [{"file": "wy.py", "first": 1, "lines": lines[:40]}],
                "maps": [MAP, MAP | {"rows": rows}],
            }
            database.save(stored := finding(number, rng.choice(names)))
            database.save_evidence(stored.id, evidence)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--findings", type=int, default=10_000)
    count = parser.parse_args().findings
    if not CHROMIUM:
        parser.error("chromium is not on PATH")
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        fill(workdir := Path(folder), count)
        page, last = workdir / "report.html", f"#f-{count:08x}"

        def search() -> None:
            browser("$('#filter').focus()")
            browser.call("Input.insertText", text=f"N={count}")

        def unfold() -> None:
            browser(f"$('{last} summary').click()")
            browser.wait_for(f"{last} .heat")

        steps = {"write": lambda: report(workdir), "load": lambda: browser.open(page)}
        for name, step in (steps | {"filter": search, "open the last": unfold}).items():
            started = time.perf_counter()
            step()
            browser(_PAINTED)
            print(f"{name}: {time.perf_counter() - started:.2f} s")
        print(f"size: {page.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
