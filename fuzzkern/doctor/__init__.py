"""Checks whether this machine can fuzz."""
