"""Judged cases a second on a GPU, beside the loops that people write by hand.

python -m benchmarks.throughput softmax|glr [--seconds S] [--workers N ...]
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.common import ROOT, fuzz
from fuzzkern.harness.loading import load
from fuzzkern.harness.sources import Source
from fuzzkern.workers.settings import Settings

HARNESSES = ROOT / "benchmarks" / "throughput_targets.py"
WARM_UP_SECONDS = 6


def hand_written_loops(name, seconds):
    import torch

    (target,) = load(Source(str(HARNESSES), name))
    dims, domain = target.domain.nominal, target.domain

    def loop(host):
        def one_case():
            inputs = {n: torch.randn(domain.shape(n, dims), device=host) for n in domain.arrays}
            inputs = {
                n: (domain.arrays[n].transform or (lambda x: x))(x) for n, x in inputs.items()
            }
            wide = {n: x.double().requires_grad_(n in domain.grad) for n, x in inputs.items()}
            on_gpu = {n: x.cuda().requires_grad_(n in domain.grad) for n, x in inputs.items()}
            got, want = target(**on_gpu), target.reference(**wide)
            if domain.grad:
                got[0].sum().backward()
                want[0].sum().backward()
                got, want = on_gpu["q"].grad, wide["q"].grad
            assert torch.allclose(got.to(host).double(), want, 1e-2, 1e-2)

        one_case()
        count, started = 0, time.monotonic()
        while time.monotonic() - started < seconds:
            one_case()
            count += 1
        return count / (time.monotonic() - started)

    torch.set_num_threads(1)
    hosts = {"softmax": ("cpu", "cuda"), "glr": ("cuda",)}[name]
    return torch.cuda.get_device_name(), {host: loop(host) for host in hosts}


def fuzzer_rate(name, seconds, workers):
    """Over the last `seconds` of a run, once kernels are compiled."""
    marks = []

    def watch(_, progress):
        if progress.targets and progress.searching:
            marks.append((progress.targets[0].seconds, progress.targets[0].counts["judged"]))

    settings = Settings(seconds=WARM_UP_SECONDS + seconds, workers=workers)
    fuzz(f"{HARNESSES}:{name}", settings, "cuda", watch)
    first = next(mark for mark in marks if mark[0] >= WARM_UP_SECONDS)
    return (marks[-1][1] - first[1]) / (marks[-1][0] - first[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["softmax", "glr"])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--workers", type=int, nargs="+", default=[1])
    options = parser.parse_args()
    with ProcessPoolExecutor(1) as pool:
        gpu, loops = pool.submit(hand_written_loops, options.name, 3).result()
    print(
        gpu,
        *(f"loop with inputs and reference on {h}: {r:.1f}/s" for h, r in loops.items()),
        sep="\n",
    )
    fuzz(f"{HARNESSES}:{options.name}", Settings(seconds=15, compilers=8), "cuda")
    for workers in options.workers:
        rate = fuzzer_rate(options.name, options.seconds, workers)
        ratios = ", ".join(
            f"{rate / baseline:.2f} of the {host} loop" for host, baseline in loops.items()
        )
        print(f"fuzzkern, {workers} workers: {rate:.1f}/s; {ratios}", flush=True)


if __name__ == "__main__":
    main()
