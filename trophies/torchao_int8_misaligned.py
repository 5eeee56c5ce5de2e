"""torchao: scaled_int8_mm faults the device on some columns of a wider matrix."""

import torch
from torchao.prototype.quantized_training import int8_mm

# Rows are 128 bytes apart, so the kernel loads vectors, from columns that wrap round at 99.
weight = torch.ones(64, 128, dtype=torch.int8, device="cuda")
a, b = weight.new_ones(64, 64), weight[:, :99]
del int8_mm._scaled_int8_mm_kernel.configs[1:]  # Saves the time for tuning.
ones, expected = torch.ones(99, device="cuda"), torch.full((64, 99), 64.0)
for matrix in (b.contiguous(), b):
    torch.testing.assert_close(int8_mm.scaled_int8_mm(a, matrix, ones[:64], ones).cpu(), expected)
    print("right with the strides", matrix.stride())
