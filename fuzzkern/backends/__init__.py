"""Adapters that observe the launches of one kind of kernel."""
