"""Keeps a harness that starts fuzzkern from starting it again in each worker, without end."""

from __future__ import annotations

import os

from fuzzkern.errors import UsageError

_ANCESTORS = "FUZZKERN_ANCESTORS"


def environment_for(role: str) -> dict[str, str]:
    """For a new process that runs a harness. Raises UsageError if this one descends from such."""
    ancestors = os.environ.get(_ANCESTORS, "").split()
    if role in ancestors:
        raise UsageError(
            "fuzzkern cannot be started from one of its own workers, which import the harness;"
            ' put whatever starts it, such as pytest.main(), under `if __name__ == "__main__":`'
        )
    # A fixed hash seed keeps the order of sets, and so a seeded run, the same each time.
    return {"PYTHONHASHSEED": "0", **os.environ, _ANCESTORS: " ".join([*ancestors, role])}
