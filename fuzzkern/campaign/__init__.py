"""The supervisor of a run: scheduling, triage, storing, `verify` and `recheck`."""
