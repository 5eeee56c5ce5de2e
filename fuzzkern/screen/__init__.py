"""Runs many value variants of one structure with one comparison, and passes or hands on each."""
