"""Runs a case that is too large for float64, as copies of a small one that is not."""
