"""Plants faults in a compiled kernel's helper, runs it on a simulator, and prints what it saw."""

import json
import os
import sys
from unittest import mock

import torch
import triton
import triton.language as tl

from fuzzkern.backends.triton import install, planting, tracing
from fuzzkern.model.trace import Trace
from fuzzkern.strength.mutants import all_mutants
from tests.backends.triton import simulator

install()
triton.runtime.driver.set_active(simulator.driver())


@triton.jit
def successor(x):
    return x + 1.0


@triton.jit
def kernel(x_ptr, y_ptr, N):
    at = tl.arange(0, 8)
    tl.store(y_ptr + at, successor(tl.load(x_ptr + at, at < N, 0.0)), at < N)


def call(probed=False):
    y = torch.zeros(4)
    with tracing(trace := Trace(probed=probed)):
        kernel[(1,)](torch.arange(4.0), y, 4)
    return y.tolist(), trace


def planted(fault):
    *_, mutant = (each for each in all_mutants(sources) if each.fault == fault)
    return planting.Planting(mutant.function, mutant.edit, sys.argv[1])


seen = {"usual": call()[0], "cache_before": sorted(os.listdir(triton.knobs.cache.dir))}
sources = planting.sources([kernel.fn])
flipped = planted("sign flipped")
with flipped.planted():
    seen["mutant"] = call()[0]
seen["restored"], restored = call()
with flipped.planted():
    seen["again"], again = call()
    with mock.patch("fuzzkern.backends.triton.instrument.kernel.obstacle", return_value="no"):
        try:
            call(probed=True)
        except planting.NoProbes as refusal:
            seen["refusal"] = str(refusal)
with planted("mask dropped").planted():
    seen["stray"] = call(probed=True)[1].bad_access.access
seen["seconds_again"] = again.compile_seconds + restored.compile_seconds
seen["cache_after"] = sorted(os.listdir(triton.knobs.cache.dir))
print(json.dumps(seen | {"scratch": os.listdir(sys.argv[1]), "pointers": sources[0].pointers}))
