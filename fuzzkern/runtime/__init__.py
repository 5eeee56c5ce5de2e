"""Runs a kernel in guarded memory, and its reference in float64."""
