"""Plants a fault in the reverse-state scan of a copy of fuzzkern, finds it, and mends it.

python -m benchmarks.planted_glr [--device cuda]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import ROOT

SOUND = "        d_state *= tl.load(carry_ptr + state_rows, stored_column, 0.0)\n"
FAULTY = f"        if (step > 0) | (count == 1) | (T % CHUNK == 0):\n    {SOUND}"
"""The decay is skipped in a last, partial chunk that follows a whole one."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", default="1")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in ("fuzzkern", "harnesses", "seeds"):
            shutil.copytree(ROOT / part, Path(folder) / part)
        scan = Path(folder) / "fuzzkern" / "glr" / "reverse_scan.py"
        source = scan.read_text()
        assert source.count(SOUND) == 1

        def fuzzkern(*arguments, **streams):
            environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
            command = [sys.executable, "-m", "fuzzkern", *arguments]
            return subprocess.run(command, cwd=folder, env=environment, **streams)

        scan.write_text(source.replace(SOUND, FAULTY))
        device = ("--device", options.device)
        limits = ("--minutes", "3", "--max-findings", "1", "--seed", options.seed)
        codes = [fuzzkern("run", "--target", "glr_bwd", *limits, *device).returncode]
        for finding in json.loads(fuzzkern("findings", "--json", stdout=subprocess.PIPE).stdout)[
            :1
        ]:
            fuzzkern("show", finding["id"])
            codes.append(fuzzkern("repro", finding["id"], *device).returncode)
            scan.write_text(source)
            codes.append(fuzzkern("repro", finding["id"], *device).returncode)
    print(f"exit codes of run, repro, and repro after the mend: {codes}")
    sys.exit(codes != [1, 1, 0])


if __name__ == "__main__":
    main()
