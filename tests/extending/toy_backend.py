"""A whole backend in one file, for a toy language with one kernel: a copy in blocks of four."""

import contextlib

import torch

from fuzzkern.model.trace import BadAccess, KernelId, Launch, Mode, SourceLine
from fuzzkern.runtime.backend import Backend, register

BLOCK = 4
KERNEL = KernelId("toy", "copy")
LOAD = SourceLine("copy.toy", 2, "out[i] = x[i]")


class ToyBackend(Backend):
    name = "toy"

    def __init__(self):
        self.trace, self.launches = None, []

    @contextlib.contextmanager
    def observe(self, trace):
        outer, self.trace = self.trace, trace
        try:
            yield
        finally:
            self.trace = outer

    def collect(self, trace):
        launches, self.launches = self.launches, []
        return launches

    def sites(self, launch):
        return {f"copy:{path}": LOAD for path in ("whole blocks", "tail", "empty")}

    def copy(self, x, reads):
        """Launches the kernel, which reads `reads` elements. With probes it stores only zeros."""
        if not (self.trace and self.trace.probed):
            self.launches.append(Launch(KERNEL, Mode.PLAIN))
            return x.clone()
        region = next(region for region in self.trace.regions if region.address == x.data_ptr())
        (size,), bad = region.shape, None
        if reads > size:
            where = LOAD.file, LOAD.line, LOAD.source
            bad = BadAccess("read", "copy", *where, region.name, size, (size // BLOCK, 0, 0))
        features = frozenset({"copy:tail" if size % BLOCK else "copy:whole blocks"})
        self.launches.append(Launch(KERNEL, Mode.INSTRUMENTED, features, bad))
        return torch.zeros_like(x)


register(TOY := ToyBackend())
