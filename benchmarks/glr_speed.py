"""Times the GDN-2 kernels beside flash-linear-attention's tuned `chunk_gdn2`, on a GPU.

python -m benchmarks.glr_speed [--jobs 16]

Needs the `fla-core` extra. Exits with 1 if our backward takes over twice as long, or if time
or memory grows faster than the length.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
from functools import partial

import torch
import torch.nn.functional as F
import triton
from triton.runtime.autotuner import Autotuner

from fuzzkern.glr import gdn2, reference

B, T, H, K = 2, 2048, 8, 128
LENGTHS = (2048, 5120, 10240, 20480)
SLOWEST = 2.0
STEEPEST = 1.15
"""How far the cost of a token may rise over `LENGTHS`, as the shortest still fits the L2 cache."""

REGIMES = {
    "ordinary": {},
    "weak decay, gates near 1": {"decay": 1e-3, "gates": 5.0},
    "the same, and similar keys": {"decay": 1e-3, "gates": 5.0, "shared": 1.0},
    "strong decay": {"decay": 8.0},
}


def draw(length, decay=1 / 16, gates=0.0, shared=0.0):
    """q, k, v, g, b and w, then the gradient of o."""
    torch.manual_seed(0)
    q, k, v, g, b, w, do = torch.randn(7, B, length, H, K, device="cuda")
    q, k = F.normalize(q, dim=-1), F.normalize(k + shared * k[:, :1], dim=-1)
    inputs = (q, k, v, decay * F.logsigmoid(g), (b + gates).sigmoid(), (w + gates).sigmoid())
    return [x.bfloat16().requires_grad_() for x in inputs], do.bfloat16()


def operators():
    from fla.ops.gdn2 import chunk_gdn2

    theirs = partial(chunk_gdn2, output_final_state=True)
    return {
        "ours": gdn2,
        "fla": theirs,
        "fla, disable_recompute": partial(theirs, disable_recompute=True),
    }


def compile_share(job, jobs):
    """Compiles every `jobs`-th autotune config of theirs, which takes one process many minutes."""
    turns = itertools.count()

    def compile_only(self, *arguments, **options):
        self.nargs = dict(zip(self.arg_names, arguments, strict=False))
        for config in self.prune_configs(options):
            if next(turns) % jobs == job:
                self.fn.run(*arguments, **options | config.all_kwargs() | {"warmup": True})

    Autotuner.run = compile_only
    inputs, do = draw(T)
    operators()["fla"](*inputs)[0].backward(do)


def milliseconds(call, queued=False):
    """The median of 30 calls. `queued` lets the host run ahead, which leaves the GPU's own time."""
    cache = torch.empty(256 << 20, dtype=torch.int8, device="cuda")
    times = []
    for _ in range(35):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        cache.zero_()
        if queued:
            torch.cuda._sleep(10_000_000)
        else:
            torch.cuda.synchronize()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[5:])


def measure(operator, length):
    inputs, do = draw(length)
    operator(*inputs)[0].backward(do)  # tunes
    inputs, do = draw(length)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    o, _ = operator(*inputs)
    forward = partial(operator, *inputs)
    backward = partial(torch.autograd.grad, o, inputs, do, retain_graph=True)
    backward()
    peak = (torch.cuda.max_memory_allocated() - before) / 2**20
    return {
        "forward": milliseconds(forward),
        "backward": milliseconds(backward),
        "forward, GPU only": milliseconds(forward, queued=True),
        "backward, GPU only": milliseconds(backward, queued=True),
        "peak MiB": peak,
    }


def errors(operators, regime):
    """For each operator, the worst relative norm among o and the gradients, against float64."""
    inputs, do = draw(T, **regime)

    def results(operator, inputs):
        o, _ = operator(*inputs)
        return o, *torch.autograd.grad(o, inputs, do.to(o.dtype))

    exact = results(reference.recurrent_fused, [x.double() for x in inputs])
    return {
        name: max(
            ((x - y).norm() / y.norm()).item()
            for x, y in zip(results(operator, inputs), exact, strict=True)
        )
        for name, operator in operators.items()
    }


def table(title, rows, style):
    columns = next(iter(rows.values()))
    print(f"\n| {title} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(format(x, style) for x in row.values())} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="0: no compiling ahead"
    )
    parser.add_argument("--tune-ms", type=float, default=100, help="for each of their configs")
    options = parser.parse_args()
    jobs, repeat = options.jobs, options.tune_ms
    triton.testing.do_bench = partial(triton.testing.do_bench, warmup=repeat / 4, rep=repeat)
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if jobs:
        with multiprocessing.get_context("spawn").Pool(jobs) as pool:
            pool.map(partial(compile_share, jobs=jobs), range(jobs), chunksize=1)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")

    rivals = operators()
    beside = {name: measure(operator, T) for name, operator in rivals.items()}
    table(f"ms at B, T, H, K = {B}, {T}, {H}, {K}", beside, ".2f")
    by_length = {length: measure(gdn2, length) for length in LENGTHS}
    table("ours, at T", by_length, ".2f")
    table("worst error", {name: errors(rivals, r) for name, r in REGIMES.items()}, ".1e")

    ratio = max(beside["ours"][x] / beside["fla"][x] for x in ("backward", "backward, GPU only"))
    shortest = by_length[LENGTHS[0]]
    growth = max(
        row[x] / shortest[x] * LENGTHS[0] / length for length, row in by_length.items() for x in row
    )
    print(f"\nour backward over fla's: {ratio:.2f}; steepest rise in cost a token: {growth:.2f}")
    sys.exit(ratio > SLOWEST or growth > STEEPEST)


if __name__ == "__main__":
    main()
