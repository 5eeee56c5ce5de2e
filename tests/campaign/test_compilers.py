import time
from dataclasses import replace
from functools import partial

from fuzzkern.campaign.compilers import compiling_ahead
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.sources import resolve
from fuzzkern.workers.catalogue import describe_all
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.settings import Limits
from tests.support import write_harness

HARNESS = """
    @fk.target(reference=lambda x: -x, inputs={"x": fk.tensor("N")}, dims={"N": (1, 9)})
    def noted(x):
        open(f"{__file__}.{len(x)}", "w").close()
        return x[:0] if len(x) == 3 else -x
"""


def test_spare_workers_run_ahead_until_one_meets_a_bug(zygote, tmp_path):
    (target,) = describe_all(zygote, resolve(str(write_harness(tmp_path, HARNESS))))
    cases = [replace(nominal_case(target.domain), dims={"N": n}) for n in range(1, 7)]
    with compiling_ahead(partial(WorkerExecutor, target, Limits(), None), cases, workers=1):
        deadline = time.monotonic() + 60
        while not any(tmp_path.glob("*.3")) and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(0.5)
    assert sorted(path.suffix for path in tmp_path.glob("*.py.*")) == [".1", ".2", ".3"]
