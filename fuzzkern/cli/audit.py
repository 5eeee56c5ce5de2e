"""`audit`: KernelBench-format kernels, with no harness."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

import click
import psutil

from fuzzkern.cli import common
from fuzzkern.cli.common import Positive, say
from fuzzkern.errors import UsageError
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.settings import Limits

_SHRINK_SECONDS = 20.0
_MOST_DEFAULT_WORKERS = 8


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--seconds", type=Positive(), default=8.0, show_default=True, help="For each kernel.")
@click.option(
    "--shrink-seconds",
    type=click.FloatRange(0, 1e8),
    help="Further time for shrinking its findings.  [default: 20; 0 in a batch]",
)
@click.option("--seed", type=int, default=0, show_default=True, help="Of the search.")
@common.device_option
@click.option(
    "--workers", type=click.IntRange(min=1), help="Kernels at a time.  [default: by the cores]"
)
@common.timeout_option
@click.option("--memory-gb", type=Positive(), help="For a case.  [default: 2 on a CPU, 8 on a GPU]")
@click.option("--again", is_flag=True, help="Do not resume: audit finished rows too.")
@common.json_option
@common.workdir_option
def audit(
    files: tuple[Path, ...],
    seconds: float,
    shrink_seconds: float | None,
    seed: int,
    device: str,
    workers: int | None,
    timeout: float,
    memory_gb: float | None,
    again: bool,
    as_json: bool,
    workdir: Workdir,
) -> None:
    """Audit REFERENCE.py CANDIDATE.py, or each pair in MANIFEST.jsonl."""
    from fuzzkern.audit import text
    from fuzzkern.audit.auditor import Options
    from fuzzkern.audit.batch import audit_all
    from fuzzkern.audit.files import Pair
    from fuzzkern.audit.manifest import read_manifest
    from fuzzkern.audit.pair_executor import preloaded
    from fuzzkern.audit.result import summary
    from fuzzkern.workers.zygotes import start_zygote

    if len(files) > 2 or (len(files) == 1 and files[0].suffix == ".py"):
        raise click.UsageError("give REFERENCE.py CANDIDATE.py, or one MANIFEST.jsonl")
    if is_batch := len(files) == 1:
        rows = read_manifest(files[0])
    else:
        rows = [pair := Pair(str(files[1]), files[0].resolve(), files[1].resolve())]
        pair.digest()  # A missing file is told at once.
    if shrink_seconds is None:
        shrink_seconds = 0 if is_batch else _SHRINK_SECONDS
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with workdir.locked(), start_zygote(device) as zygote:
        memory = int((memory_gb or (2 if zygote.device == "cpu" else 8)) * 2**30)
        options = Options(seconds, shrink_seconds, seed, Limits(timeout, memory))
        start, workers = preloaded(zygote), workers or _default_workers()
        if is_batch:
            with text.progress(len(rows), stderr=as_json) as show:
                results = audit_all(rows, start, options, workdir, workers, not again, show)
        else:
            results = audit_all(rows, start, options, workdir, resume=False)
    if not is_batch and results[0].verdict == "broken" and not as_json:
        raise UsageError(results[0].reason)
    if as_json:
        documents = [result.to_json() for result in results]
        common.say_json(
            {"results": documents, "summary": summary(results)} if is_batch else documents[0]
        )
    else:
        say(f"\n{text.totals(summary(results))}" if is_batch else text.details(results[0]))
        if found := [finding["id"] for result in results for finding in result.findings]:
            option = "" if str(workdir.path) == "crashes" else f" --workdir {workdir.path}"
            say(f"\nnext: fuzzkern show {found[0]}{option}")
    verdicts = {result.verdict for result in results}
    if any(result.internal_error for result in results):
        sys.exit(os.EX_SOFTWARE)
    if "fail" in verdicts:
        sys.exit(common.FOUND)
    if "broken" in verdicts and not is_batch:
        sys.exit(common.BROKEN)
    sys.exit(common.CLEAN if verdicts == {"pass"} else common.UNJUDGED)


def _default_workers() -> int:
    """Each audit has a worker that searches and, at times, one that confirms."""
    return min(max(2 * len(psutil.Process().cpu_affinity()) // 3, 1), _MOST_DEFAULT_WORKERS)
