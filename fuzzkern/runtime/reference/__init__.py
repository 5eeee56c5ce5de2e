"""Runs a reference in float64, whatever dtypes it chooses for itself."""
