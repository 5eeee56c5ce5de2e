"""Does each planted fault's standalone script fail, and then pass with a sound kernel?

python -m benchmarks.standalone [--keep FOLDER] [NAME ...]

Both runs are in a Python that cannot import fuzzkern. The sound kernel is the harness's reference,
computed in float32 on contiguous copies and rounded to the dtypes that the reference returns.
"""

import argparse
import contextlib
import sys
import tempfile
from collections import Counter
from pathlib import Path

from fuzzkern.campaign.campaign import Campaign
from fuzzkern.errors import UsageError
from fuzzkern.harness.sources import resolve
from fuzzkern.report.standalone import standalone_script
from fuzzkern.standalone.trial import run_script
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.settings import Limits, Settings
from fuzzkern.workers.zygotes import start_zygote
from tests.quality.catalogue import BY_NAME, FAULTS

MEND = """
def mend(harness):
    import inspect, os, runpy, sys
    from unittest import mock

    from torch.utils._pytree import tree_map_only

    stand_in = mock.MagicMock()
    stand_in.masked = lambda tensor, mask: tensor
    sys.path.insert(0, os.path.dirname(harness))
    sys.modules["fuzzkern"] = stand_in
    with mock.patch("torch.library.custom_op"):
        runpy.run_path(harness)
    sys.modules["fuzzkern"] = None
    reference = stand_in.target.call_args.kwargs["reference"]
    names = inspect.signature(reference).parameters

    def sound(**inputs):
        inputs = {{name: value for name, value in inputs.items() if name in names}}
        dense = tree_map_only(torch.Tensor, lambda x: x.clone().contiguous(), inputs)
        wide = lambda x: x.float() if x.is_floating_point() and x.element_size() < 4 else x
        natural, out = reference(**dense), reference(**tree_map_only(torch.Tensor, wide, dense))
        if torch.is_tensor(out):
            return out.to(natural.dtype)
        return tuple(each.to(like.dtype) for each, like in zip(out, natural))

    return sound


{kernel} = mend({harness!r})
main()
"""


def outcome(entry, zygote, folder):
    """The finding's gate and kind, the script's length, and what came of it."""
    limits = Limits(timeout=2.0 if entry.gate == "RUN-02" else 20.0)
    (target,) = describe_all(zygote, resolve(str(entry.path)))
    if not (workdir := Workdir(folder / entry.name)).path.exists():
        workdir.path.mkdir()
        Campaign(
            [target], Settings(seed=1, cases=5000, max_findings=1, limits=limits), workdir
        ).run()
    with contextlib.closing(workdir.database()) as database:
        findings = database.findings(entry.name)
    if not findings:
        return "", 0, "not found"
    gate = f"{findings[0].gate}:{findings[0].kind}"
    try:
        with contextlib.closing(WorkerExecutor(target, limits, None)) as executor:
            source, draft = standalone_script(findings[0], executor)
    except UsageError as refusal:
        return gate, 0, f"refused: {refusal}"
    (folder / f"{entry.name}.py").write_text(source)
    if entry.gate == "PRP-01" or "steps=" in entry.path.read_text():
        return gate, source.count("\n"), "fails: there is no sound kernel to try"
    mended = source.rpartition("if __name__")[0]
    mended += MEND.format(kernel=entry.name, harness=str(entry.path))
    (script := folder / f"{entry.name}_mended.py").write_text(mended)
    done = run_script(script, draft)
    last = done.stderr.strip().rpartition("\n")[2]
    result = f"fails when mended: {last}" if done.returncode else "fails, then passes"
    return gate, source.count("\n"), result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the scripts, and findings to use again"
    )
    options = parser.parse_args()
    runnable = [fault for fault in FAULTS if options.device == "cpu" or not fault.cpu_only]
    counts = Counter()
    print("| fault | finding | lines | its script |\n" + "| --- " * 4 + "|")
    with start_zygote(options.device) as zygote, tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        for entry in [BY_NAME[name] for name in options.names] or runnable:
            gate, lines, result = outcome(entry, zygote, folder)
            counts[result.partition(":")[0]] += 1
            print(f"| {entry.name} | {gate} | {lines or ''} | {result} |", flush=True)
    print("\n" + "; ".join(f"{result}: {count}" for result, count in counts.most_common()))
    sys.exit(bool(counts["fails when mended"]))


if __name__ == "__main__":
    main()
