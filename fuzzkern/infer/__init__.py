"""Declarations inferred from real calls, for `fk.compare` and `fk.record`."""
