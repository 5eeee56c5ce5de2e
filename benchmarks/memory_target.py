"""The target of memory.py: a control that now and then notes its process's memory."""

import os
import time
from dataclasses import replace

import psutil
import torch

from tests.quality.catalogue import BY_NAME

SECONDS_A_SAMPLE = 1.0
sampled = 0.0


def _watched(kernel):
    def call(**inputs):
        global sampled
        if time.monotonic() - sampled > SECONDS_A_SAMPLE:
            sampled = time.monotonic()
            with open(os.environ["MEMORY_LOG"], "a") as log:
                host = psutil.Process().memory_info().rss
                print(os.getpid(), host, torch.cuda.memory_reserved(), file=log)
        return kernel(**inputs)

    return call


control = BY_NAME[os.environ["MEMORY_CONTROL"]].load()
control = replace(control, kernel=_watched(control.kernel))
