"""Turns a case into tensors, runs kernel and reference, and records what happened."""
