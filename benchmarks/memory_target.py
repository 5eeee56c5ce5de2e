"""The target of memory.py: the small softmax, which now and then notes its process's memory."""

import itertools
import os

import psutil
import torch

import fuzzkern as fk
from benchmarks.throughput_targets import softmax

CALLS_A_SAMPLE = 1000
calls = itertools.count(1)


@fk.target(reference=softmax.reference, inputs=softmax.inputs, dims={"M": (1, 16), "N": (1, 256)})
def watched_softmax(x):
    if next(calls) % CALLS_A_SAMPLE == 0:
        with open(os.environ["MEMORY_LOG"], "a") as log:
            host = psutil.Process().memory_info().rss
            print(os.getpid(), host, torch.cuda.memory_reserved(), file=log)
    return softmax(x)
