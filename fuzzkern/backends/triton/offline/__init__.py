"""Compiles Triton kernels for a GPU that is not there."""
