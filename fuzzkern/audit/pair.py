"""The path that generated harnesses import. The code is in `fuzzkern.synth.pair`."""

from fuzzkern.synth.pair import audited

__all__ = ["audited"]
