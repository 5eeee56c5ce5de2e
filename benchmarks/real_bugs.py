"""Does fuzzkern find bugs that Liger-Kernel and flash-linear-attention have shipped?

    python -m benchmarks.real_bugs --releases DIR

Each row fuzzes a faulty release until its own bug is among the minimised findings, and then
replays that finding on a sound release. Nothing is installed or fetched: DIR holds a folder for
each release, and `common` for einops and packaging. Missing ones are listed with their commands.
fla-core 0.5 needs Triton 3.6.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

Finding = dict[str, Any]
"""One element of `fuzzkern findings --json`."""

ROOT = Path(__file__).resolve().parent.parent
HARNESSES = ROOT / "benchmarks" / "real_bugs"
POLL_SECONDS = 2.0
"""Each look starts a process, which competes with the run for a core."""
STOP_SECONDS = 30.0
REPRO_SECONDS = 1800.0
"""Interpreting the 65,536 programs that pass a grid limit takes minutes."""


@dataclass(frozen=True)
class Signature:
    """Tells one bug from the others in its operator. The patterns are searched for."""

    gate: str
    """In "gate:kind"."""
    message: str = ""
    needs: str = ""
    """In some entry of `depends_on`."""
    without: str | None = None
    """In no entry of `depends_on`."""
    dims: Callable[[dict[str, int]], bool] = lambda _: True

    def matches(self, finding: Finding) -> bool:
        causes = re.sub("in the smallest case, | and ", "\n", "\n".join(finding["depends_on"]))
        return bool(
            re.search(self.gate, f"{finding['gate']}:{finding['kind']}")
            and re.search(self.message, finding["message"])
            and re.search(self.needs, causes, re.MULTILINE)
            and not (self.without and re.search(self.without, causes, re.MULTILINE))
            and self.dims(finding["dims"])
        )


@dataclass(frozen=True)
class Row:
    name: str
    report: str | None
    bug: str
    target: str
    faulty: str
    sound: str | None
    signature: Signature
    sound_target: str | None = None
    """Where the remedy is another call, and not another release."""
    caveat: str | None = None


def local(harness: str) -> str:
    return str(HARNESSES / harness)


ROWS = (
    Row(
        "layer_norm_padding",
        "Liger-Kernel#582",
        "padded lanes enter the variance",
        "liger_layer_norm",
        "liger-kernel-0.5.3",
        "liger-kernel-0.5.5",
        Signature(
            r"^(CMP-0[13]|ORD-03):value",
            "^output 0 is wrong",
            without="^dtype",
            dims=lambda dims: dims["N"].bit_count() > 1,
        ),
    ),
    Row(
        "cross_entropy_upstream",
        "Liger-Kernel#680",
        'reduction="none" scales every row by the first upstream gradient',
        "liger_cross_entropy",
        "liger-kernel-0.5.8",
        "liger-kernel-0.5.9",
        Signature(
            "^CMP-02:value",
            "^gradient of logits",
            needs="^reduction='none'",
            without="^(dtype|softcap|label_smoothing)",
            dims=lambda dims: dims["M"] > 1,
        ),
    ),
    Row(
        "rms_norm_offset",
        "Liger-Kernel#804",
        "the row offset wraps past 2^31 elements",
        local("rms_norm_launcher.py"),
        "liger-kernel-0.6.0",
        "liger-kernel-0.6.1",
        Signature("^(MEM-01|LAY-01:far)", needs=r"^x .*past element 2\^31"),
        caveat="fuzzes rms_norm_forward; LigerRMSNormFunction needs 2^31 elements to reach it",
    ),
    Row(
        "rms_norm_upstream",
        "Liger-Kernel#376",
        "the backward pass overwrites the upstream gradient",
        local("rms_norm_upstream.py:default"),
        "liger-kernel-0.8.7",
        "liger-kernel-0.8.7",
        Signature("^MEM-03:upstream"),
        sound_target=local("rms_norm_upstream.py:out_of_place"),
    ),
    Row(
        "cross_entropy_transposed",
        None,
        "for logits whose last stride is not 1, the gradient returned is the logits",
        "liger_cross_entropy",
        "liger-kernel-0.8.7",
        "liger-kernel-0.6.2",
        Signature("^LAY-01:strides", "^gradient of logits", "^logits (transposed|taken with a)"),
    ),
    Row(
        "group_norm_variance",
        None,
        "the one-pass variance cancels when the mean is large",
        "liger_group_norm",
        "liger-kernel-0.8.7",
        None,
        # No offset is required: shrinking may trade it for a group of two close values.
        Signature(
            "^((CMP|ORD)-0[13]:value|EXC-01:minted)", "^output 0", without="^(dtype|weight|bias)"
        ),
    ),
    Row(
        "cross_entropy_masked",
        None,
        "NaN when the first 32,768 logits are -inf",
        "liger_cross_entropy",
        "liger-kernel-0.8.7",
        None,
        Signature("^EXC-01", "got nan", "^logits .*-inf", dims=lambda dims: dims["V"] > 2**15),
    ),
    Row(
        "conv1d_upstream",
        "fla#871",
        "the strides of the upstream gradient are ignored",
        local("fla_causal_conv1d.py"),
        "fla-core-0.5.0",
        "fla-core-0.5.1",
        Signature("^LAY-01:strides", needs="^upstream"),
    ),
    Row(
        "attn_decoding_wide",
        "fla#1031",
        "outputs past the first tile of V are left unwritten",
        local("fla_attn_decoding.py"),
        "fla-core-0.5.1",
        "fla-core-0.5.2",
        Signature("^MEM-02:unwritten", "^output 0", dims=lambda dims: dims["V"] > 64),
    ),
    Row(
        "kda_unmasked_gate",
        "fla#1135",
        "the decay is read out of bounds unless K is a power of two",
        local("fla_recurrent_kda.py"),
        "fla-core-0.5.2",
        "fla-core-0.6.0",
        Signature("^MEM-01:read", r"tl\.load\(p_g\b"),
    ),
    Row(
        "relu_square_tail",
        "fla#1103",
        "the last block of 4,096 is read and written without a mask",
        local("fla_relu_square.py"),
        "fla-core-0.5.2",
        "fla-core-0.6.0",
        Signature("^MEM-01", dims=lambda dims: dims["M"] * dims["N"] % 4096 != 0),
    ),
    Row(
        "conv1d_update_grid",
        "fla#1097",
        "a batch of 65,536 exceeds the grid's y limit",
        local("fla_causal_conv1d_update.py"),
        "fla-core-0.5.2",
        "fla-core-0.6.0",
        Signature("^RES-02:grid", dims=lambda dims: dims["B"] >= 2**16),
    ),
)


@dataclass
class Result:
    row: str
    report: str | None
    bug: str
    caveat: str | None
    seconds: float | None = None
    """From starting the process, imports included, until the finding was seen minimised."""
    finding: Finding | None = None
    sound_passes: bool | None = None
    sound_output: str | None = None
    others: list[Finding] = field(default_factory=list)
    cases: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Fuzzkern:
    """The command line, with one release on the path and one workdir."""

    release: Path
    workdir: Path

    def start(self, *arguments: object, **streams: Any) -> subprocess.Popen[str]:
        path = (self.release, self.release.parent / "common", ROOT, os.environ.get("PYTHONPATH"))
        return subprocess.Popen(
            [sys.executable, "-m", "fuzzkern", *map(str, arguments), "--workdir", self.workdir],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path)))},
            text=True,
            **streams,
        )

    def query(self, command: str) -> Any:
        with self.start(command, "--json", stdout=subprocess.PIPE) as process:
            output = process.communicate()[0]
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, f"fuzzkern {command}")
        return json.loads(output)


def stop(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def search(row: Row, fuzzkern: Fuzzkern, options: argparse.Namespace, result: Result) -> None:
    arguments = ["--target", row.target, "--device", options.device, "--seed", options.seed]
    log = fuzzkern.workdir / "run.log"
    with log.open("w") as output:
        started = time.monotonic()
        run = fuzzkern.start(
            "run", *arguments, "--seconds", options.seconds, stdout=output, stderr=output
        )
    try:
        while run.poll() is None and (left := started + options.seconds - time.monotonic()) > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(min(POLL_SECONDS, left))
            elapsed = time.monotonic() - started
            minimised = (f for f in fuzzkern.query("findings") if f["minimised"])
            if found := next(filter(row.signature.matches, minimised), None):
                result.seconds, result.finding = round(elapsed, 1), found
                break
        ended_early = run.poll() is not None
    finally:
        stop(run)
    if ended_early and not result.finding:
        last_line = log.read_text().strip().rpartition("\n")[2]
        result.error = f"the run ended early with exit code {run.returncode}: {last_line}"


def replay(row: Row, fuzzkern: Fuzzkern, device: str, result: Result) -> None:
    assert result.finding
    target = row.sound_target or row.target
    arguments = [result.finding["id"], "--target", target, "--device", device]
    with fuzzkern.start(
        "repro", *arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as repro:
        try:
            result.sound_output = repro.communicate(timeout=REPRO_SECONDS)[0].strip()
            result.sound_passes = repro.returncode == 0
        except subprocess.TimeoutExpired:
            stop(repro)
            result.sound_output, result.sound_passes = "the replay timed out", False


def measure(row: Row, options: argparse.Namespace, workdirs: Path) -> Result:
    result = Result(row.name, row.report, row.bug, row.caveat)
    workdir = workdirs / row.name
    workdir.mkdir(parents=True)
    faulty = Fuzzkern(options.releases / row.faulty, workdir)
    try:
        search(row, faulty, options, result)
        own_id = result.finding and result.finding["id"]
        result.others = [f for f in faulty.query("findings") if f["id"] != own_id]
        result.cases = sum(stats["cases"] for stats in faulty.query("status")["targets"].values())
    except subprocess.CalledProcessError as error:
        result.error = str(error)
    if result.finding and row.sound:
        replay(row, Fuzzkern(options.releases / row.sound, workdir), options.device, result)
    print(f"{row.name}: {'found' if result.finding else 'missed'}", file=sys.stderr)
    return result


def install_commands(rows: Sequence[Row], releases: Path) -> list[str]:
    """One for each folder that these rows need and that is not there."""
    needed = {name for row in rows for name in (row.faulty, row.sound) if name}
    packages = {name: "==".join(name.rsplit("-", 1)) for name in sorted(needed)}
    packages["common"] = "einops packaging"
    return [
        f"pip install --no-deps --target {releases / name} {requirement}"
        for name, requirement in packages.items()
        if not (releases / name).is_dir()
    ]


def cells(result: Result) -> list[str]:
    others = " ".join(sorted(f"{f['gate']}:{f['kind']}" for f in result.others)) or "-"
    if (finding := result.finding) is None:
        return [result.row, "error" if result.error else "missed", "-", "-", "-", others]
    dims = " ".join(f"{name}={size}" for name, size in finding["dims"].items())
    return [
        result.row,
        f"{result.seconds:.0f}",
        f"{finding['gate']}:{finding['kind']}",
        f"{dims} {finding['dtype']}",
        {True: "yes", False: "NO", None: "-"}[result.sound_passes],
        others,
    ]


def print_report(results: Sequence[Result], seconds: float) -> None:
    header = ["row", "seconds", "gate", "minimal case", "sound passes", "other findings"]
    lines = [header, *map(cells, results)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    found = sum(result.finding is not None for result in results)
    print(f"\n{found} of {len(results)} found within {seconds:g} s each")
    for result in results:
        unsound = result.sound_output if result.sound_passes is False else None
        for note in filter(None, (result.caveat, result.error, unsound)):
            print(f"{result.row}: {note}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [row.name for row in ROWS]
    parser.add_argument("--releases", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="ROW", help=", ".join(names)
    )
    parser.add_argument("--seconds", type=float, default=120, help="for each row (default: 120)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="rows at once; each wants two cores")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each row's workdir in DIR")
    options = parser.parse_args()
    options.releases = options.releases.resolve()
    rows = [row for row in ROWS if row.name in options.only]
    if options.jobs < 1 or options.seconds <= 0:
        parser.error("--jobs and --seconds must be positive")
    if commands := install_commands(rows, options.releases):
        parser.error("\n  ".join(["folders are missing; fill them with", *commands]))
    if options.keep and (used := [row.name for row in rows if (options.keep / row.name).exists()]):
        parser.error(f"{options.keep} already holds {', '.join(used)}; a row must start afresh")

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        workdirs = options.keep or Path(scratch)
        results = list(pool.map(lambda row: measure(row, options, workdirs), rows))
    print_report(results, options.seconds)
    if options.json:
        settings = {name: getattr(options, name) for name in ("seconds", "device", "jobs", "seed")}
        document = {**settings, "rows": [asdict(result) for result in results]}
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    return int(any(not result.finding or result.sound_passes is False for result in results))


if __name__ == "__main__":
    sys.exit(main())
