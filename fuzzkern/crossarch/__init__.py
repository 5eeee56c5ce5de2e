"""Checks a target's launches against the limits of GPUs other than this machine's."""
