"""The target of memory.py: a control that now and then notes its process's memory."""

import itertools
import os
from dataclasses import replace

import psutil
import torch

from tests.quality.catalogue import BY_NAME

CALLS_A_SAMPLE = 1000
calls = itertools.count(1)


def _watched(kernel):
    def call(**inputs):
        if next(calls) % CALLS_A_SAMPLE == 0:
            with open(os.environ["MEMORY_LOG"], "a") as log:
                host = psutil.Process().memory_info().rss
                print(os.getpid(), host, torch.cuda.memory_reserved(), file=log)
        return kernel(**inputs)

    return call


control = BY_NAME[os.environ["MEMORY_CONTROL"]].load()
control = replace(control, kernel=_watched(control.kernel))
