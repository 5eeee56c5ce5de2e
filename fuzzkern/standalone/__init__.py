"""Writes a finding as a script that runs without fuzzkern, for a bug report to a library."""
