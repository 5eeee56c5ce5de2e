"""Compiles the project's Triton kernels with and without probes for sm_90, and prints the feedback.

With `--times` it prints how long each took instead; give it an empty TRITON_CACHE_DIR.
"""

import functools
import json
import sys

import simulator
import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

from fuzzkern.backends.triton import install, tracing
from fuzzkern.model.trace import Trace
from tests.quality import catalogue


def gdn2():
    from fuzzkern.glr import gdn2

    inputs = [torch.zeros(1, 64, 1, 64, dtype=torch.bfloat16).requires_grad_() for _ in range(6)]
    gdn2(*inputs)[0].sum().backward()


def nominal(target):
    inputs = catalogue.ordinary_inputs(target, "cpu", 0)
    for name in target.domain.grad:
        inputs[name].requires_grad_()
    outputs = [out for out in catalogue.as_tuple(target(**inputs)) if out.requires_grad]
    if outputs:
        torch.autograd.backward(outputs, [torch.ones_like(out) for out in outputs])


def calls():
    yield "glr", gdn2
    for entry in catalogue.FAULTS + catalogue.CONTROLS:
        if entry.uses_triton:
            yield entry.name, functools.partial(nominal, entry.load())


def stop_after_ttir():
    """Probes are in place by then, and the later stages take ten times as long."""

    def finish(module, metadata):
        metadata.update(name="kernel", shared=0, tmem_size=0, cluster_dims=(1, 1, 1))
        return b""

    add_stages = CUDABackend.add_stages

    def add_first_stage(backend, stages, *args):
        add_stages(backend, stages, *args)
        for name in stages.keys() - {"ttir"}:
            del stages[name]
        stages["cubin"] = finish

    CUDABackend.add_stages = add_first_stage


def observe(call):
    seconds = []
    for probed in (False, True):
        with tracing(trace := Trace(probed=probed)):
            call()
        seconds.append(round(trace.compile_seconds, 2))
    return trace.feedback, seconds


if __name__ == "__main__":
    install()
    triton.runtime.driver.set_active(simulator.driver(execute=False))
    if "--times" in sys.argv:
        for name, call in calls():
            print(name, *observe(call), flush=True)
    else:
        stop_after_ttir()
        print(json.dumps({name: observe(call)[0] for name, call in calls()}))
