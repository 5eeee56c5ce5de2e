"""The error message for a misspelt name."""

import difflib
from collections.abc import Collection


def unknown(what: str, name: object, known: Collection[str]) -> str:
    """A message for a name that does not exist, with the likeliest intended one."""
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known) or 'none'}"
    return f"unknown {what} {name!r}; {hint}"
