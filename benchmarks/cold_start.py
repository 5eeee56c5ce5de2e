"""From an empty Triton cache, how much of a GPU run is spent waiting for the compiler?

python -m benchmarks.cold_start [--minutes 5] [--target glr_bwd] [--cache EMPTY_DIR]
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile

from benchmarks.common import ROOT

STEP_SECONDS = 30
FIRST_MINUTE = 60


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", default="5")
    parser.add_argument("--target", default="glr_bwd")
    parser.add_argument("--cache", help="keeps the compiled kernels")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cache = options.cache or f"{folder}/cache"
        if os.path.exists(cache) and os.listdir(cache):
            parser.error(f"{cache} is not empty")
        folders = {"FUZZKERN_WORKDIR": f"{folder}/workdir", "TRITON_CACHE_DIR": cache}
        place = {"cwd": ROOT, "env": os.environ | folders}
        command, marks = [sys.executable, "-m", "fuzzkern"], []
        limits = ["--target", options.target, "--minutes", options.minutes, "--device", "cuda"]
        run = subprocess.Popen([*command, "run", *limits], **place)
        while run.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(STEP_SECONDS)
            status = json.loads(subprocess.check_output([*command, "status", "--json"], **place))
            marks += status["targets"].values()
        if run.returncode == 1:
            subprocess.run([*command, "findings", "--json"], **place)
    print("\n| seconds | judged | seconds waiting | features |\n" + "| --- " * 4 + "|")
    for mark in marks:
        cells = (mark[key] for key in ("seconds", "judged", "compiler_wait_seconds", "features"))
        print(f"| {' | '.join(f'{cell:.0f}' for cell in cells)} |")
    first, last = min(marks, key=lambda mark: abs(mark["seconds"] - FIRST_MINUTE)), marks[-1]
    waited = last["compiler_wait_seconds"] - first["compiler_wait_seconds"]
    share = waited / (last["seconds"] - first["seconds"])
    print(f"\nexit code {run.returncode}; waiting after the first minute: {share:.1%}")
    sys.exit(run.returncode)


if __name__ == "__main__":
    main()
