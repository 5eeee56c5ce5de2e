"""Do sound kernels stay at minor findings, and do faulty ones get a worse one?

python -m benchmarks.severity_pairs FOLDER [NAME ...] [--device cuda] [--jobs 4] [--seconds 60]

Each harness in FOLDER has a sound target NAME and a faulty one NAME_bug. A sound kernel may have a
finding above minor only for a NaN input of which no output shows a trace. Rows are printed as they
come, so a run that is cut short still tells something.
"""

import argparse
import sys
import time
import traceback
from concurrent.futures import as_completed
from pathlib import Path

from benchmarks.common import fuzz, jobs, processor
from fuzzkern.harness.sources import resolve
from fuzzkern.model.rating import Reason
from fuzzkern.model.severity import Severity
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.settings import Settings
from fuzzkern.workers.zygotes import start_zygote

FAULTY = "_bug"


def targets_in(folder, names):
    """Loads only the files that are needed, if each is called after its sound target."""
    files = {folder / f"{name.removesuffix(FAULTY)}.py" for name in names}
    paths = files if files and all(file.exists() for file in files) else [folder]
    sources = [source for path in paths for source in resolve(str(path))]
    with start_zygote("cpu") as zygote:
        return {target.name: str(target.source) for target in describe_all(zygote, sources, [])}


def search(name, source, options):
    """Returns the name, the cases run, the findings from the worst down, and the seconds taken."""
    settings = Settings(
        seed=options.seed,
        seconds=None if options.cases else options.seconds,
        cases=options.cases,
        compilers=options.compilers,
        grace=options.grace,
    )
    started = time.monotonic()

    def watch(campaign, progress):
        if options.first and name.endswith(FAULTY) and serious(progress.findings.values()):
            campaign.interrupt(grace=0)

    try:
        progress = fuzz(source, settings, options.device, watch)
    except Exception:
        traceback.print_exc()
        return name, 0, None, time.monotonic() - started
    cases = progress.targets[0].counts["cases"]
    return name, cases, progress.ranked(), time.monotonic() - started


def serious(findings):
    """Those above minor, leaving out the lost NaNs that a sound kernel may have."""
    above = (finding for finding in findings if finding.severity is not Severity.MINOR)
    return [finding for finding in above if Reason.NAN_LOST.grounds not in finding.impact]


def is_right(name, findings):
    if name.endswith(FAULTY):
        return any(finding.severity is not Severity.MINOR for finding in findings)
    return not serious(findings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="targets; all by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--cores", type=int, default=2, help="for each job")
    parser.add_argument("--compilers", type=int, default=0, help="spare workers for each job")
    parser.add_argument("--seconds", type=float, default=60, help="for each target")
    parser.add_argument("--grace", type=float, default=Settings.grace, help="for triage after that")
    parser.add_argument("--cases", type=int, help="for each target, instead of --seconds")
    parser.add_argument("--first", action="store_true", help="stop a faulty one once it is caught")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_intermixed_args()
    sources = targets_in(options.folder, options.names)
    if unknown := set(options.names) - sources.keys():
        parser.error(f"no such target: {', '.join(sorted(unknown))}")
    names, right, only_one = options.names or sorted(sources), [], 0
    print(f"{processor()}, --device {options.device}, --jobs {options.jobs}\n", flush=True)
    with jobs(options.jobs, cores_each=options.cores) as pool:
        runs = [pool.submit(search, name, sources[name], options) for name in names]
        for run in as_completed(runs):
            name, cases, findings, seconds = run.result()
            is_ok = findings is not None and cases > 0 and is_right(name, findings)
            right += [name] * is_ok
            only_one += name.endswith(FAULTY) and len(serious(findings or ())) == 1
            print(f"{'ok   ' if is_ok else 'WRONG'} {name}: {cases} cases, {seconds:.0f} s")
            for f in findings or ():
                state = "" if f.amplified else " (provisional)"
                where = f"{f.gate}:{f.kind} at case {f.found_at_case}"
                print(f"      {f.severity}{state} {where}: {f.impact}")
            sys.stdout.flush()
    faulty = [name for name in names if name.endswith(FAULTY)]
    found = sum(name in faulty for name in right)
    print(f"\n{len(right) - found} of {len(names) - len(faulty)} sound kernels stay at minor")
    print(f"{found} of {len(faulty)} faulty ones have a finding above minor")
    if not options.first:
        print(f"{only_one} of them have exactly one, lost NaNs aside")
    sys.exit(len(right) != len(names))


if __name__ == "__main__":
    main()
