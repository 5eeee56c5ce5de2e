"""Runs Triton kernels on a CPU, with the semantics of compiled code."""
