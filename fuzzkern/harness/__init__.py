"""Declaring a target, checking the declaration, and loading it from a file."""
