# Written by `fuzzkern export`. It fails while the bug is there.
#
# 0b213df8  demo_softmax  CMP-03:value  M=1 N=3 float32  (open)
#   contract    CMP-03: every declared shape works
#   broke       output 0 is wrong: 3 of 3 elements; at [0, 1] expected 0.333333333, got 0.296922743, budget 7.3e-07
#   case        M=1 N=3 float32
#   depends on  N > 2 and N not a power of two
#   seen        17 times, first at case 9; fails 3 of 3 replays
#   on          CPU, torch 2.13.0+cpu, Triton 3.9.0
#   harness     demo_softmax

from math import inf, nan  # noqa: F401

import torch

import fuzzkern as fk

x = torch.full((1, 3), 1.0, dtype=torch.float32)

inputs = {'x': x}
upstream = []

fk.check('demo_softmax', inputs, upstream, only='wrong result', tries=3, device='cpu')
print("passed")
