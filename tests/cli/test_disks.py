"""Real full and read-only disks: small tmpfs mounts, in a mount namespace of the test's own."""

import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT, write_row_sum

FUZZKERN = shlex.join([sys.executable, "-m", "fuzzkern"])


@pytest.fixture
def on_small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()

    def run(script):
        mount = f"mount -t tmpfs -o size=40m none {shlex.quote(str(disk))} || exit 99"
        lines = [mount, f"export DISK={shlex.quote(str(disk))}", script]
        try:
            command = ["unshare", "--map-root-user", "--mount", "bash", "-c", "\n".join(lines)]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        except FileNotFoundError:
            pytest.skip("needs unshare")
        if done.returncode == 99 or done.stderr.startswith("unshare:"):
            pytest.skip("needs a mount namespace")
        assert "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    return run


FILL = """
def fill():
    with open(os.environ["DISK"] + "/filler", "ab", 0) as filler:
        while True: filler.write(bytes(4096))
"""


def test_a_workdir_that_fills_up_or_is_read_only_loses_nothing(on_small_disk, tmp_path):
    body = """
        if M == 2: raise KeyError
        if os.path.exists(__file__ + ".go"):
            try: fill()
            except OSError: pass
    """
    harness = write_row_sum(tmp_path, body)
    harness.write_text(harness.read_text() + FILL)
    run = f"{FUZZKERN} run --target {shlex.quote(str(harness))} --device cpu --seed 1"
    said = on_small_disk(f"""
        export FUZZKERN_WORKDIR=$DISK/w
        {run} --max-findings 1 >/dev/null
        touch {shlex.quote(str(harness))}.go
        {run} --seconds 200 2>&1 | tail -n 1; echo "filled up: ${{PIPESTATUS[0]}}"
        {run} 2>&1; echo "still full: $?"
        rm $DISK/filler; mount -o remount,ro $DISK
        {run} 2>&1; echo "read-only: $?"
        {FUZZKERN} findings
    """)
    filled, full, read_only, listed = said.split(": 2\n")
    assert "cannot write to the workdir" in filled and "full" in filled
    assert "the disk is full" in full and "Read-only file system" in read_only
    assert "RUN-01:exception" in listed


def test_a_full_disk_under_the_compilers_is_no_finding(on_small_disk, tmp_path):
    harness = write_row_sum(tmp_path, "fill()")
    harness.write_text(harness.read_text() + FILL)
    said = on_small_disk(f"""
        export TRITON_CACHE_DIR=$DISK FUZZKERN_WORKDIR={shlex.quote(str(tmp_path / "w"))}
        {FUZZKERN} run --target {shlex.quote(str(harness))} --device cpu --seconds 5; echo "exit $?"
    """)
    assert "is full" in said and "no findings" in said and "exit 3" in said
